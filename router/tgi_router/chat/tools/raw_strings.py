"""A string's schema as regexes over its own characters, for formats that neither quote nor escape it as JSON does."""

import re

from llguidance import regex_to_lark

from tgi_backends.text.schema import Node
from tgi_router.chat.tools.markup import literal
from tgi_router.chat.tools.schemas import Budget

ANY_TEXT = "/(?s:.*)/"

_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAYS})"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "email": r"[^\x00-\x20@<>]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*",
}


def raw_string(node: Node, budget: Budget) -> list[str]:
    """Lark terminals, all of which the string must match."""
    if "enum" in node:
        return [f"({' | '.join(map(literal, node['enum']))})"]
    conditions = [f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/"]
    if node.get("format") in _FORMATS:
        conditions.append(f"/{_FORMATS[node['format']]}/")
    if "pattern" in node and budget.compiles(f"start: {(pattern := _whole(node['pattern']))}"):
        conditions.append(pattern)
    return conditions


def _whole(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and a terminal matches the whole string."""
    starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)(\\\\)*\$\Z", pattern))
    inner = pattern[starts : len(pattern) - ends]
    inner = regex_to_lark(inner.replace("$|^", "|") if starts and ends else inner, "dw")
    return f"/{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}/"
