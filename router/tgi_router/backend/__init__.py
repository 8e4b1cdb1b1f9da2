"""The shard's client."""
