"""Encoding with the tokenizers library."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers

from tgi_backends.common.errors import LoadError
from tgi_backends.text.splits import SPLITS, Split
from tgi_backends.text.vocabulary import SPACE_MARK, Encoder, Span, piece_bytes

# Only the batch calls release the GIL, and they cost more than a short text does.
_LONG_TEXT = 512
_PRIVATE_USE = range(0xF0000, 0x10FFFE)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


BYTE_OF = _byte_alphabet()
_ALPHABET = frozenset(BYTE_OF)


class FastEncoder(Encoder):
    def __init__(self, backend: tokenizers.Tokenizer, origin: str) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._renamed = cache(lambda controls: _Renamed(backend, controls))
        self.added = {token_id: token.content for token_id, token in backend.get_added_tokens_decoder().items()}
        self.size = max(backend.get_vocab_size(with_added_tokens=False), max(self.added, default=-1) + 1)

        steps = _decoder_steps(backend)
        self._byte_level = "ByteLevel" in steps
        marks_spaces = "Metaspace" in steps or steps.get("Replace", {}).get("pattern") == {"String": SPACE_MARK}
        if not self._byte_level and not marks_spaces:
            raise LoadError(
                f"The decoder in {origin} is neither byte-level nor SentencePiece's. Use the model's own tokenizer."
            )
        self.adds_space = "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"

    def ids(self, text: str) -> list[int]:
        if len(text) < _LONG_TEXT:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def spans(self, text: str) -> list[Span]:
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        return [(token_id, *offsets) for token_id, offsets in zip(encoding.ids, encoding.offsets, strict=True)]

    def spans_with_only(self, text: str, controls: frozenset[int], real: Mapping[int, int]) -> list[Span]:
        return self._renamed(controls).spans(text, real)

    def find(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        token = self.added.get(token_id) or self._backend.id_to_token(token_id) or ""
        if not self._byte_level:
            return piece_bytes(token)
        if token_id in self.added or not _ALPHABET.issuperset(token):
            return token.encode()
        return bytes(map(BYTE_OF.__getitem__, token))

    def to_json(self) -> str:
        return self._backend.to_str()


class _Renamed:
    """A copy of a tokenizer whose control tokens have random names, so that only those we substitute are matched.

    Each name is as long as the real one, which keeps offsets right.
    """

    def __init__(self, original: tokenizers.Tokenizer, controls: frozenset[int]) -> None:
        self._backend = tokenizers.Tokenizer(original.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self._backend, step, getattr(original, step))
        self._names: dict[int, str] = {}
        tokens = []
        for token_id, token in original.get_added_tokens_decoder().items():
            name = token.content
            if token_id in controls:
                name = "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in name)
            self._names[token_id] = name
            flags = {flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "single_word", "normalized")}
            tokens.append(AddedToken(name, **flags))
        self._backend.add_tokens(tokens)
        self._original_ids = {self._backend.token_to_id(name): token_id for token_id, name in self._names.items()}

    def spans(self, text: str, real: Mapping[int, int]) -> list[Span]:
        parts, position = [], 0
        for start, token_id in real.items():
            parts += [text[position:start], self._names[token_id]]
            position = start + len(self._names[token_id])
        encoding = self._backend.encode_batch(["".join(parts) + text[position:]], add_special_tokens=False)[0]
        return [
            (self._original_ids.get(token_id, token_id), *offsets)
            for token_id, offsets in zip(encoding.ids, encoding.offsets, strict=True)
        ]


def byte_level_bpe(
    vocab: dict[str, int], merges: Sequence[tuple[str, str]], split: str, prefix_space: bool = False
) -> tokenizers.Tokenizer:
    """`split` says how text is cut before merging: "gpt2", "digits" and then as GPT-2, or one of `SPLITS`."""
    rule = SPLITS.get(split, Split(()))
    backend = tokenizers.Tokenizer(models.BPE(vocab, list(merges), ignore_merges=rule.ignore_merges))
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not rule.patterns))
    if split == "digits":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _decoder_steps(backend: tokenizers.Tokenizer) -> dict[str, dict[str, Any]]:
    probe = tokenizers.Tokenizer(models.BPE())  # so as not to serialise the vocabulary
    probe.decoder = backend.decoder
    decoder = json.loads(probe.to_str())["decoder"] or {"decoders": []}
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}
