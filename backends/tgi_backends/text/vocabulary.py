"""What a tokenizer is made of, whichever files it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

SPACE_MARK = "▁"  # how SentencePiece spells a space
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

Span = tuple[int, int, int]  # a token's id, and where it starts and stops in the text, in characters


class Encoder(ABC):
    """Splits text into tokens and adds none of its own."""

    size: int
    added: Mapping[int, str]  # the tokens that are matched whole, before the rest is split
    adds_space: bool  # it puts a space before the text, which decoding takes off again

    @abstractmethod
    def ids(self, text: str) -> list[int]: ...

    @abstractmethod
    def spans(self, text: str) -> list[Span]: ...

    @abstractmethod
    def spans_with_only(self, text: str, controls: frozenset[int], real: Mapping[int, int]) -> list[Span]:
        """Like `spans`, but the added tokens in `controls` are plain text, except at the offsets in `real`.

        `real` maps an offset to the id of the token that starts there, in rising order.
        """

    @abstractmethod
    def find(self, token: str) -> int | None: ...

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, for an id below `size`."""

    @abstractmethod
    def to_json(self) -> str:
        """An equivalent tokenizer.json."""


@dataclass(frozen=True)
class Vocabulary:
    encoder: Encoder
    prefix: tuple[int, ...]  # the special tokens that go around a text
    suffix: tuple[int, ...]
    special_ids: frozenset[int]
    eos_ids: tuple[int, ...]  # the tokenizer's own comes first
    named_tokens: Mapping[str, str]  # "bos_token" and the like, for chat templates


def piece_bytes(piece: str) -> bytes:
    """The bytes of a piece in SentencePiece's spelling."""
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()
