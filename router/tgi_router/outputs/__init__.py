"""From the tokens that the shard sends to text."""
