"""Patterns for all that comes before a call's arguments."""

import re
from collections.abc import Iterable, Mapping

from tgi_router.chat.tools.formats import NAME, PATTERNS, PLACEHOLDER, CallFormat


class Heads:
    """Many long names take a while to compile, so this is made once for a request, before its answer streams."""

    def __init__(self, spoken: CallFormat, tags: Mapping[str, str], names: Iterable[str]) -> None:
        self.names = {spoken.spell(name): name for name in names}
        middles = spoken.middles
        choices = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        name_end = "" if all(middles) else r"(?=[^\w.:/ -])"  # or one name could be taken for the start of another
        rest = f"(?P<name>{choices}){name_end}{_pattern(middles)}"
        self.first = re.compile(rf"\s*{_pattern(tags)}{rest}")
        self.next = re.compile(_pattern(spoken.betweens) + rest)
        # All that can be foreseen of a first call. An answer in JSON can begin like one and go another way.
        openings = [one for one, tag in tags.items() if not tag]
        heads = (opening + name + middle for opening in openings for name in self.names for middle in middles)
        self.untagged_starts = tuple({PLACEHOLDER.split(head)[0] for head in heads})


def _pattern(texts: Iterable[str]) -> str:
    patterns = PATTERNS | {NAME: "(?P=name)"}
    choices = ["".join(patterns.get(part) or re.escape(part) for part in PLACEHOLDER.split(text)) for text in texts]
    return f"(?:{'|'.join(choices)})" if choices else "(?!)"
