"""From what a client asks to a valid request for the shard."""
