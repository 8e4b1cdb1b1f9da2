"""Keeping control tokens, such as <|im_start|>, as plain text when a client types them, so that it cannot forge a turn.

Before a template sees the client's strings, a mark goes inside each control token in them. The marks come out of the
rendered prompt again, and a token that spans the place of one is encoded as ordinary text.
"""

import itertools
import re
import secrets
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tgi_backends.text.tokenizer import Tokenizer, well_formed
from tgi_backends.text.vocabulary import Span

_MARK = str(10**17 + secrets.randbelow(10**17))  # digits pass through `tojson`, `upper` and the like unchanged
_BARRED = re.compile(r"<[|\uff5c].+>")  # DeepSeek opens turns with such tokens, and does not call them special
_TAG = re.compile(r"<.+>|\[.+\]")
_SHORTEST = 3  # characters; some models' padding token is an ordinary character
_LONGEST_COMPARED = 48


class Quoted(str):
    """Text that the server wrote, whose control tokens count. Any client text in it has been through `quote`."""


class Controls:
    """A model's control tokens: the special ones, those that open turns, and tags in its template, such as <think>."""

    def __init__(self, tokenizer: Tokenizer, template: str, reserved: Iterable[int]) -> None:
        """`reserved` count as special: the tokens that open a role's turn, or stand for an image."""
        self._tokenizer = tokenizer
        self._encoder = tokenizer.vocabulary.encoder
        added = {token: name for token, name in self._encoder.added.items() if len(name.strip()) >= _SHORTEST}
        special = {*tokenizer.special_ids, *tokenizer.eos_ids, *reserved}
        turns = {token: name for token, name in added.items() if token in special or _BARRED.fullmatch(name)}
        self._names = turns | {token: name for token, name in added.items() if name in template and _TAG.match(name)}
        self._ids = frozenset(self._names)
        self._starts, self._starts_but_tags = _starts(self._names.values()), _starts(turns.values())

    def quote(self, value: Any, keep_tags: bool = False) -> Any:
        """A copy of a JSON value, with marks in its strings and keys."""
        if isinstance(value, Quoted):
            return value
        if isinstance(value, str):
            return (self._starts_but_tags if keep_tags else self._starts).sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(entry, keep_tags) for key, entry in value.items()}
        return [self.quote(entry, keep_tags) for entry in value] if isinstance(value, list | tuple) else value

    def ids(self, marked: str) -> list[int]:
        if _MARK not in marked:
            ids = self._tokenizer.encode(marked, add_special_tokens=False)
            # A normaliser can make a control token of characters that only look like it.
            if all(ids.count(token) <= marked.count(self._names[token]) for token in self._ids.intersection(ids)):
                return ids
        return [token for token, _, _ in self.spans(marked)]

    def spans(self, marked: str) -> list[Span]:
        """The tokens, with offsets in the text as it is once the marks are taken out."""
        parts = well_formed(marked).split(_MARK)
        text, marks = "".join(parts), list(itertools.accumulate(map(len, parts)))
        spans = self._encoder.spans(text)
        found = [span for span in spans if self._is_control(text, span)]
        real = {}
        for token, start, stop in found:
            place = text.find(self._names[token], start, stop)  # the span may include white space
            if place >= 0 and marks[bisect_right(marks, place)] >= place + len(self._names[token]):
                real[place] = token
        if len(real) == len(found):
            return spans
        return list(self._spell_out(text, self._encoder.spans_with_only(text, self._ids, real), real))

    def _is_control(self, text: str, span: Span) -> bool:
        """Whether the text spells the control token. The unknown token may instead stand for a rare character."""
        token, start, stop = span
        return token in self._names and _folded(self._names[token]) in _folded(text[start:stop])

    def _spell_out(self, text: str, spans: list[Span], real: Mapping[int, int]) -> Iterator[Span]:
        """Split a typed control token into characters, for vocabularies that also hold it as an ordinary piece."""
        for span in spans:
            token, start, stop = span
            if not self._is_control(text, span) or text.find(self._names[token], start, stop) in real:
                yield span
                continue
            for offset, character in enumerate(self._names[token]):
                place = min(start + offset, stop - 1)
                whole = self._encoder.find(character)
                pieces = [self._encoder.find(f"<0x{byte:02X}>") for byte in character.encode()]
                for piece in pieces if whole is None else [whole]:
                    if piece is not None:
                        yield piece, place, place + 1


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()


def _starts(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of a token, or of a part of one that the text beside it could complete."""
    names = sorted(token.strip()[:_LONGEST_COMPARED] for token in tokens)
    choices = [
        f"{re.escape(first)}(?={_rest([name[1:] for name in group], may_end=not first.isalnum())})"
        for first, group in itertools.groupby(names, lambda name: name[0])
    ]
    # Some templates put angle brackets around the keys of a schema.
    insides = [name[1:-1] for name in names if name[0] == "<" and not name[1].isalnum()]
    if insides:
        choices.append(rf"\A(?={_rest(insides, may_end=False)}(?:>|\Z)).")
    return re.compile("|".join(choices) or "(?!)")


def _rest(endings: list[str], may_end: bool) -> str:
    """A regex for any of the sorted `endings`, nested as a trie so that matching costs the same for any number."""
    choices = [
        first and re.escape(first) + _rest([ending[1:] for ending in group], may_end)
        for first, group in itertools.groupby(endings, lambda ending: ending[:1])
    ]
    if may_end:
        choices.append(r"\s*+\Z")
    return f"(?:{'|'.join(choices)})"
