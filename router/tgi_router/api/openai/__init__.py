"""The routes under `/v1`, which follow OpenAI."""
