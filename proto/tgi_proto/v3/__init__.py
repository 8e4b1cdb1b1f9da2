"""The `generate.v3` package of the shard protocol."""
