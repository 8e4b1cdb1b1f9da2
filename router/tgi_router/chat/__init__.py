"""The one chat path, whichever API asks: `replies.prepare_chat` takes a `Conversation` and gives typed events."""
