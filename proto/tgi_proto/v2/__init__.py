"""The `generate.v2` package of the shard protocol."""
