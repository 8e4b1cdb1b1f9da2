"""A long mixed load on a fixture model, with ranks killed on the way."""
