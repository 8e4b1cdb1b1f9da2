"""What a user can set: flags, variables and kvargs. Each option is declared once, in `schema.py`."""
