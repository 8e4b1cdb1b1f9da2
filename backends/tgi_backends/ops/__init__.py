"""The operations that a decoder is made of, in three implementations of one interface."""
