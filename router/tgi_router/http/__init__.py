"""Serving HTTP: connections, bodies, responses and errors."""
