"""Flags, environment variables and a model's keyword arguments (kvargs). Each is declared once, in `schema.py`."""
