"""The way of every POST request through the router."""
