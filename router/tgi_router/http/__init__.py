"""Serving HTTP: connections, bodies, errors and event streams."""
