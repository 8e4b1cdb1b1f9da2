"""A model's thinking before its answer: how it is marked, how a grammar waits for it, and how it is told apart."""
