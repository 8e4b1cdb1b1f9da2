"""Checkpoint in, tokens out."""
