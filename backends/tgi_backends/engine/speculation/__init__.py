"""Guessing a sequence's next tokens, so that one step can check several. See docs/speculation.md."""
