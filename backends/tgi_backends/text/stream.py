"""Turning generated tokens into text as they arrive."""

from codecs import utf_8_decode
from collections.abc import Iterable, Sequence

from tgi_backends.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class TextStream:
    """Gives out whole characters only, and watches for stop strings."""

    __slots__ = ("_held", "_parts", "_stops", "_tail", "_tail_length", "_tokenizer", "_until", "stopped")

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Iterable[str] = (), until: str = ""
    ) -> None:
        """Once the output contains `until`, as text or as one special token, stop strings no longer apply."""
        self._until = until
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = tuple(filter(None, stop))
        self._tail_length = max(1, *map(len, (until, *self._stops))) - 1
        self._tail = ""  # the end of the text, where a stop string may have begun
        self._parts: list[str] = []
        self._held = b""  # the first bytes of a character that a later token will finish
        # A prompt given as ids may end inside a character.
        self._decode(b"".join(map(tokenizer.token_bytes, prompt_ids[-_LONGEST_CHARACTER:])), final=False)

    @property
    def text(self) -> str:
        """All output so far but the special tokens, up to the end of a stop string."""
        return "".join(self._parts)

    def push(self, token_id: int, last: bool = False) -> str:
        """Return the text that this token completes. A special token gives its own name and adds nothing."""
        if self.stopped:
            return ""
        if not self._held and (text := self._tokenizer.plain_text(token_id)):
            if self._stops:
                return self._emit(text)
            self._parts.append(text)
            return text
        data = self._tokenizer.token_bytes(token_id)
        if token_id not in self._tokenizer.special_ids:
            return self._emit(self._decode(data, last))
        name = data.decode(errors="replace")
        if name == self._until:
            self._stops = ()
        self.stopped = any(stop in self._tail + name for stop in self._stops)
        if last or self.stopped:
            self._held = b""  # no token will follow to finish the character
        return name

    def flush(self) -> str:
        """Give up waiting for the rest of a character."""
        return "" if self.stopped else self._emit(self._decode(b"", final=True))

    def _decode(self, data: bytes, final: bool) -> str:
        data = self._held + data
        text, used = utf_8_decode(data, "replace", final)
        self._held = data[used:]
        return text

    def _emit(self, text: str) -> str:
        if self._stops and text:
            window = self._tail + text
            ends = [start + len(stop) for stop in self._stops if (start := window.find(stop)) >= 0]
            if self._until and (start := window.find(self._until)) >= 0:
                ends, self._stops = [end for end in ends if end < start + len(self._until)], ()
            if ends:
                text = window[len(self._tail) : min(ends)]
                self.stopped = True
            self._tail = window[max(len(window) - self._tail_length, 0) :]
        self._parts.append(text)
        return text
