"""What a user can set: flags, variables and kvargs."""
