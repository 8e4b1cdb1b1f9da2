"""Whether a model fits, and with which limits, before any weight is loaded."""
