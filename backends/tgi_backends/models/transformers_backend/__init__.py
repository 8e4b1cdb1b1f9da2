"""The slower path: a decoder of transformers' behind our runner."""
