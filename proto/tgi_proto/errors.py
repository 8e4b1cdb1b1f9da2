"""The messages of a shard's errors, which are for the client and may quote its request."""

import re

_QUOTE = re.compile(r"""[:\n]| ['"]""")


def headline(message: str) -> str:
    """The part that a log may keep: what comes before a colon or a quotation."""
    return _QUOTE.split(message, maxsplit=1)[0]
