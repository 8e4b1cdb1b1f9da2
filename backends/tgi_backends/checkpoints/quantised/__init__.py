"""Weights that are quantised while they load, or that a checkpoint stores quantised."""
