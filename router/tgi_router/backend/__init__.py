"""The client of rank 0, which speaks for all shards."""
