"""The `generate.v1` package of the shard protocol."""
