"""Between text and token ids: tokenizers, streaming, chat and grammars. Nothing here imports torch."""
