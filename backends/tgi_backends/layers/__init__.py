"""The blocks that every family shares."""
