"""What every family is composed from."""
