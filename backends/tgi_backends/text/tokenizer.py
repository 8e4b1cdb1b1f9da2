"""A model's tokenizer."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tgi_backends.checkpoints.layout import find_gguf
from tgi_backends.common.files import as_path
from tgi_backends.text.folder_vocabulary import read_folder_vocabulary
from tgi_backends.text.gguf_vocabulary import read_gguf_vocabulary
from tgi_backends.text.vocabulary import Span, Vocabulary

_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Safe to share between threads. Ids past the vocabulary, which a padded model can produce, decode to nothing."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.vocab_size = vocabulary.encoder.size
        self.special_ids = vocabulary.special_ids
        self.eos_ids = frozenset(vocabulary.eos_ids)
        self.eos_id = vocabulary.eos_ids[0]
        self._bytes: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}
        self.plain_text = cache(self._plain_text)

    def encode(self, text: str, add_special_tokens: bool = True, truncate: int | None = None) -> list[int]:
        """`truncate` keeps that many tokens: the added special ones, and the end of the text."""
        ids = self.vocabulary.encoder.ids(well_formed(text))
        prefix, suffix = (self.vocabulary.prefix, self.vocabulary.suffix) if add_special_tokens else ((), ())
        if not truncate:
            return [*prefix, *ids, *suffix]
        surplus = max(len(prefix) + len(ids) + len(suffix) - truncate, 0)
        return [*prefix, *ids[surplus:], *suffix][-truncate:]

    def encode_with_offsets(self, text: str, add_special_tokens: bool = True) -> list[Span]:
        """Each token's id, start and stop, in characters. Added special tokens have (0, 0)."""
        spans = self.vocabulary.encoder.spans(well_formed(text))
        if not add_special_tokens:
            return spans
        prefix, suffix = ([(token, 0, 0) for token in ids] for ids in (self.vocabulary.prefix, self.vocabulary.suffix))
        return prefix + spans + suffix

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        skipped = self.special_ids if skip_special else ()
        text = b"".join(self.token_bytes(token) for token in ids if token not in skipped).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.encoder.adds_space else text

    def token_text(self, token_id: int) -> str:
        """The token decoded alone."""
        text = self._texts.get(token_id)
        if text is None:
            text = self._texts[token_id] = self.decode([token_id])
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        data = self._bytes.get(token_id)
        if data is None:
            if not 0 <= token_id < self.vocab_size:
                return b""
            data = self._bytes[token_id] = self.vocabulary.encoder.token_bytes(token_id)
        return data

    def _plain_text(self, token_id: int) -> str | None:
        """What the token adds to a text, or None if it is special or holds part of a character."""
        if token_id in self.special_ids or not 0 <= token_id < self.vocab_size:
            return None
        text = self.vocabulary.encoder.token_bytes(token_id).decode(errors="replace")
        return None if "\ufffd" in text else text


def load_tokenizer(path: str | Path, *, config_path: str | Path | None = None) -> Tokenizer:
    """Load the tokenizer of a folder or a GGUF file. `config_path` is another tokenizer_config.json."""
    path, config = as_path(path), Path(config_path) if config_path else None
    gguf_path = find_gguf(path)
    return Tokenizer(read_gguf_vocabulary(gguf_path, config) if gguf_path else read_folder_vocabulary(path, config))


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no tokenizer takes."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
