"""Conversations, and the formats that models write tool calls in."""
