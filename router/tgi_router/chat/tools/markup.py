"""A format's texts as one tokenizer writes them. A tag may be a special token, an ordinary token or plain text."""

import re
from collections.abc import Iterable, Mapping

from tgi_backends.text.tokenizer import Tokenizer
from tgi_router.chat.tools.formats import PATTERNS, quote

_FIRST_STAND_IN = 0xDC00
STAND_IN = re.compile("[\ud800-\udfff]")
_SYMBOL = re.compile(f"({STAND_IN.pattern}|[{''.join(PATTERNS)}])")


class Markup:
    """In the text that the parser reads, a special token is a stand-in: a lone surrogate, which no decoded text holds.

    So a model that spells out the same letters, as when it quotes a user, has written text.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str], taken: Mapping[int, str]) -> None:
        """`taken` has the stand-ins that tokens already have."""
        whole, added = "\n".join(texts), tokenizer.vocabulary.encoder.added
        names = {token: added[token] for token in sorted(tokenizer.special_ids & added.keys()) if added[token] in whole}
        names = {token: name for token, name in names.items() if len(name) > 2}  # a pad token may be one character
        self.stand_ins = {token: taken.get(token, chr(_FIRST_STAND_IN + place)) for place, token in enumerate(names)}
        self._by_name = {names[token]: stand_in for token, stand_in in self.stand_ins.items()}
        self._ids = {stand_in: token for token, stand_in in self.stand_ins.items()}
        self._names = re.compile("|".join(map(re.escape, sorted(self._by_name, key=len, reverse=True))) or "(?!)")

    def spoken(self, text: str) -> str:
        """With stand-ins."""
        return self._names.sub(lambda found: self._by_name[found[0]], text)

    def lark(self, before: str, name: str = "", after: str = "") -> str:
        """Symbols for spoken texts, and for a client's `name` between them, which is only ever text."""
        *head, start = _SYMBOL.split(before)
        end, *tail = _SYMBOL.split(after)
        return " ".join(filter(None, [*map(self._symbol, head), _text(start + name + end), *map(self._symbol, tail)]))

    def _symbol(self, part: str) -> str:
        if part in self._ids:
            return f"<[{self._ids[part]}]>"
        return f"/{PATTERNS[part]}/" if part in PATTERNS else _text(part)


def split_first(spoken: str) -> tuple[str, str]:
    """The plain text at the start, and the rest."""
    text = _SYMBOL.split(spoken)[0]
    return text, spoken[len(text) :]


def split_last(spoken: str) -> tuple[str, str]:
    """The rest, and the plain text at the end."""
    text = _SYMBOL.split(spoken)[-1]
    return spoken[: len(spoken) - len(text)], text


def literal(text: str) -> str:
    return quote(text).replace("\x7f", "\\u007f")


def _text(text: str) -> str:
    return literal(text) if text else ""
