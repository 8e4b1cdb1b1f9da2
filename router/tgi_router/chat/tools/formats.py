"""The ways in which models write calls, and a table of what a chat template does not show."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# Placeholders in a format's texts: the tool's name again, the call's id, and its number among the calls.
NAME, ID, NUMBER = "\x01", "\x02", "\x03"
PLACEHOLDER = re.compile(f"([{NAME}{ID}{NUMBER}])")
PATTERNS = {ID: "[A-Za-z0-9_-]{1,40}", NUMBER: "[0-9]{1,4}"}
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class Frame(NamedTuple):
    """What stands between an argument's key and its value, and after the value."""

    before: str
    after: str


class Keyed(NamedTuple):
    """Arguments that are not one JSON object, as in `<parameter=KEY>VALUE</parameter>`."""

    before_key: str
    string: Frame | None  # of a string, which is not escaped. None if strings are JSON like the other values
    other: Frame
    separator: str
    quote: str  # inside a value, encloses unescaped strings, and keys are then bare. Empty for JSON


@dataclass(frozen=True)
class CallFormat:
    """A turn of calls is: opening, name, middle, arguments, (between, name, middle, arguments)*, closing.

    Each field lists the forms that a model may write, with the template's own first.
    """

    openings: tuple[str, ...]
    middles: tuple[str, ...]
    betweens: tuple[str, ...]  # empty if a turn has only one call
    closings: tuple[str, ...]
    keyed: Keyed | None = None
    indented: bool = False  # its JSON may have line breaks

    @property
    def beginning(self) -> str:
        """What the first call starts with."""
        opening = self.openings[0].lstrip()
        return tag_of(opening) or PLACEHOLDER.split(opening)[0].partition(":")[0]

    def converted(self, convert: Callable[[str], str]) -> "CallFormat":
        """With `convert` applied to each of its texts."""
        parts = (self.openings, self.middles, self.betweens, self.closings)
        openings, middles, betweens, closings = (tuple(map(convert, texts)) for texts in parts)
        if keyed := self.keyed:
            string, other = keyed.string and Frame(*map(convert, keyed.string)), Frame(*map(convert, keyed.other))
            keyed = Keyed(convert(keyed.before_key), string, other, convert(keyed.separator), convert(keyed.quote))
        return CallFormat(openings, middles, betweens, closings, keyed, self.indented)

    def texts(self) -> list[str]:
        texts = [*self.openings, *self.middles, *self.betweens, *self.closings]
        if keyed := self.keyed:
            texts += [keyed.before_key, *(keyed.string or ()), *keyed.other, keyed.separator, keyed.quote]
        return texts

    def spell(self, name: str) -> str:
        return quote(name)[1:-1] if self.openings[0].endswith('"') else name

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """`calls` has each one's name and arguments."""
        text = ""
        for number, (name, arguments) in enumerate(calls):
            lead = (self.betweens or [self.closings[0] + self.openings[0]])[0] if number else self.openings[0].lstrip()
            text += _filled(lead + NAME + self.middles[0], self.spell(name), number) + self._arguments(arguments)
        return text + _filled(self.closings[0], "", len(calls) - 1)

    def _arguments(self, arguments: Any) -> str:
        if not (keyed := self.keyed):
            return quote(arguments)
        members = []
        for key, value in arguments.items():
            frame, text = (keyed.string, value) if keyed.string and type(value) is str else (keyed.other, quote(value))
            members.append(keyed.before_key + key + frame.before + text + frame.after)
        return keyed.separator.join(members)


def quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def tag_of(opening: str) -> str:
    """The part of an opening that commits a model to a call. Without one, only the start of an answer can be a call."""
    opening = PLACEHOLDER.split(opening.lstrip())[0]
    if opening == _HARMONY_OPENING:  # its first tag also opens other channels
        return opening
    if tag := TAG.match(opening):
        return tag[0]
    words = re.split(r"[\[{]", opening)[0].strip()
    return "" if len(words) < 4 or words.startswith("```") else words


def _filled(text: str, name: str, number: int) -> str:
    return text.translate({ord(NAME): name, ord(ID): f"call{number:05}", ord(NUMBER): str(number)})


# Qwen's and Hermes' format, which we also ask for when a template has none.
TAGGED = CallFormat(
    ('<tool_call>\n{"name": "',),
    ('", "arguments": ',),
    ('}\n</tool_call>\n<tool_call>\n{"name": "',),
    ("}\n</tool_call>",),
)
BARE = CallFormat(('{"name": "',), ('", "parameters": ',), ('}\n{"name": "', '}; {"name": "'), ("}",))  # Llama 3's
_GRANITE = CallFormat(
    ('<|tool_call|>[{"name": "', '<tool_call>[{"name": "'), ('", "arguments": ',), ('}, {"name": "',), ("}]",)
)
_PHI = CallFormat(('<|tool_call|>[{"name": "',), ('", "arguments": ',), ('}, {"name": "',), ("}]<|/tool_call|>",))

# For templates that list the tools but do not write past calls: a sign in the template, and the format that it means.
_BY_SIGN = {"<|/tool|>": _PHI, "<|tool_call|>": _GRANITE, "<tool_call>": TAGGED, '"parameters": ': BARE}
# Templates write these, and models often leave them out.
_OPTIONAL = (f"[CALL_ID]{ID}", f', "id": "{ID}"', "<|tool_response>", "<|call|>")
# gpt-oss names the tool before or after the channel, and may mark the arguments as JSON.
_HARMONY_OPENING = "<|channel|>commentary to=functions."
_HARMONY_MIDDLES = tuple(
    f"{channel}{kind}<|message|>"
    for channel in ("<|channel|>commentary", "")
    for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
)
_PYTHON_TAG = "<|python_tag|>"


def format_by_sign(template: str) -> CallFormat | None:
    return next((known for sign, known in _BY_SIGN.items() if sign in template), None)


def with_variants(learned: CallFormat, tokens: Iterable[str]) -> CallFormat:
    """Adds the forms that models are known to write, beside their template's. `tokens` are the added tokens."""
    openings, middles, betweens, closings = learned.openings, learned.middles, learned.betweens, learned.closings
    if openings[0].endswith("to=functions."):
        openings, middles, betweens = (*openings, _HARMONY_OPENING), middles + _HARMONY_MIDDLES, ()
    elif (openings, closings) == (TAGGED.openings, TAGGED.closings):
        betweens += TAGGED.betweens
    elif openings == BARE.openings:
        betweens += BARE.betweens if closings == BARE.closings else ()
        openings += (_PYTHON_TAG + openings[0],) if _PYTHON_TAG in tokens else ()

    def forms(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*texts, *(text.replace(part, "") for text in texts for part in _OPTIONAL)]))

    closings += (closings[0].rstrip(),)
    return replace(
        learned, openings=openings, middles=forms(middles), betweens=forms(betweens), closings=forms(closings)
    )
