"""Requests in, tokens out: scheduling, the KV pool, sampling and the loop that drives the model."""
