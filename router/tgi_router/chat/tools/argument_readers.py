"""A call's arguments, as they arrive in the model's syntax, become JSON text."""

import contextlib
import re

from pydantic_core import from_json

from tgi_backends.text.numbers import is_number, satisfies
from tgi_backends.text.schema import Node
from tgi_router.chat.tools.argument_rules import ArgumentTypes, opening_brackets
from tgi_router.chat.tools.formats import Keyed, quote
from tgi_router.chat.tools.schemas import TYPES
from tgi_router.outputs.markers import safe_length

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORDS = (*_PYTHON_WORDS, *_PYTHON_WORDS.values())
_WORD = re.compile(r"[\w.+-]+")
_IN_STRING = re.compile(r'(?:[^"\\]|\\.)*+', re.DOTALL)


class JsonReader:
    """Reads one value. `quote`, if given, encloses strings that are not escaped, and keys may then be bare.

    Like the other readers, `read` returns JSON and the text that it has not used, which must be given again.
    """

    def __init__(self, quote: str = "") -> None:
        self.done = False
        self._quote = quote
        self._open: list[str] = []  # brackets
        self._ending = ""  # of the string that it is in
        self._at_key = False

    def read(self, text: str) -> tuple[str, str]:
        parts, position = [], 0
        while position < len(text) and not self.done:
            part, end = self._string(text, position) if self._ending else self._token(text, position)
            if end == position:
                break
            parts.append(part)
            position, self.done = end, not self._open and not self._ending
        return "".join(parts), text[position:]

    def _string(self, text: str, start: int) -> tuple[str, int]:
        if text.startswith(self._ending, start):
            end, self._ending = start + len(self._ending), ""
            return '"', end
        if self._ending == '"':
            found = _IN_STRING.match(text, start)
            assert found
            return found[0], found.end()
        end = text.find(self._ending, start)
        end = max(safe_length(text, [self._ending]), start) if end < 0 else end
        return _escaped(text[start:end]), end

    def _token(self, text: str, start: int) -> tuple[str, int]:
        character = text[start]
        for delimiter in filter(None, ('"', self._quote)):
            if text.startswith(delimiter, start):
                self._ending, self._at_key = delimiter, False
                return '"', start + len(delimiter)
            if delimiter.startswith(text[start : start + len(delimiter)]):
                return "", start
        if self._at_key and character != "}" and not character.isspace():
            end = text.find(":", start)
            self._at_key = end < 0
            return ("", start) if end < 0 else (quote(text[start:end]), end)
        if word := _WORD.match(text, start):
            return ("", start) if word.end() == len(text) else (_PYTHON_WORDS.get(word[0], word[0]), word.end())
        if character in "{[":
            self._open.append(character)
        elif character in "}]":
            del self._open[-1:]
        if not character.isspace():
            self._at_key = character in "{," and self._open[-1:] == ["{"]
        return character, start + 1


class _RawReader:
    """Reads a value that has no quotes, up to `ending`. It is a string unless it is of another of the `types`."""

    def __init__(self, ending: str, types: list[Node]) -> None:
        self.done = False
        self._ending = ending
        self._types = types
        self._is_string = False

    def read(self, text: str) -> tuple[str, str]:
        end = text.find(self._ending)
        self.done = end >= 0
        end = end if self.done else safe_length(text, [self._ending])
        value, opening = text[:end], ""
        if not self._is_string:
            if self.done and (other := self._as_other(value)):
                return other, text[end:]
            if not self.done and self._may_be_other(value):
                return "", text
            self._is_string, opening = True, '"'
        return opening + _escaped(value) + '"' * self.done, text[end:]

    def _may_be_other(self, start: str) -> bool:
        if all(node["type"] == "string" for node in self._types):
            return False
        return start[:1] in "{[" or bool(re.fullmatch(r"[\d.eE+-]+", start)) or any(w.startswith(start) for w in _WORDS)

    def _as_other(self, text: str) -> str:
        if text != text.strip() or any(text in node.get("enum", ()) for node in self._types):
            return ""
        text = _PYTHON_WORDS.get(text, text)
        with contextlib.suppress(ValueError):
            value = from_json(text, allow_inf_nan=False)
            for node in self._types:
                kind = node["type"]
                fits = satisfies(value, node | {"type": [kind]}) if is_number(value) else TYPES[type(value)] == kind
                if fits and kind != "string" and value in node.get("enum", [value]):
                    return text
        return ""


class KeyedReader:
    """Reads the arguments of a keyed format. `closers` has the characters that can come first after them."""

    def __init__(self, keyed: Keyed, types: ArgumentTypes, closers: str) -> None:
        self.done = False
        self._keyed = keyed
        self._types = types
        self._closers = closers
        self._count = 0
        self._value: JsonReader | _RawReader | None = None
        self._after = ""  # what follows the last value

    def read(self, text: str) -> tuple[str, str]:
        parts = []
        while text and not self.done:
            part, rest = self._value.read(text) if self._value else self._key(text)
            parts.append(part)
            if self._value and self._value.done:
                self._value = None
            elif len(rest) == len(text):
                break
            text = rest
        return "".join(parts), text

    def _key(self, whole: str) -> tuple[str, str]:
        keyed, text = self._keyed, whole[len(self._after) :]
        lead = (keyed.separator if self._count else "") + keyed.before_key
        if lead.startswith(text):
            return "", whole
        if not text.startswith(lead) or (not lead and text[0] in self._closers):
            self.done = True
            return "}" if self._count else "{}", text
        if not (found := self._head(text[len(lead) :])):
            return "", whole
        key, before = found
        text, types = text[len(lead) + len(key) + len(before) :], self._types.get(key, self._types.get(None, []))
        self._value, self._after = JsonReader(keyed.quote), keyed.other.after
        if keyed.string and before == keyed.string.before:
            if keyed.string != keyed.other:
                self._value, self._after = _RawReader(keyed.string.after, []), keyed.string.after
            elif any(node["type"] == "string" for node in types) and text[0] not in opening_brackets(types):
                self._value = _RawReader(self._after, types)
        self._count += 1
        return f"{', ' if self._count > 1 else '{'}{quote(key)}: ", text

    def _head(self, text: str) -> tuple[str, str] | None:
        """The key and what stands before its value, once that value has begun."""
        befores = [frame.before for frame in (self._keyed.string, self._keyed.other) if frame]
        keys = [key for key in self._types if key is not None]
        keys += sorted(text[:end] for before in befores if (end := text.find(before)) >= 0)[:1]
        heads = [(key, before) for key in keys for before in befores]
        if any((key + before).startswith(text) for key, before in heads):
            return None
        whole = [head for head in heads if text.startswith("".join(head))]
        return max(whole, key=lambda head: (head[0] in self._types, len("".join(head))), default=None)


def _escaped(text: str) -> str:
    return quote(text)[1:-1]
