"""What a reply is made of, in the order that the model wrote it."""

from typing import NamedTuple

from tgi_router.outputs.pieces import Scored


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    """More of the model's thinking, if the conversation asks for that apart from the answer."""

    text: str


class CallStart(NamedTuple):
    number: int  # among the reply's calls, from 0
    id: str
    name: str


class CallArguments(NamedTuple):
    """More of the JSON text of a call's arguments."""

    number: int
    text: str


Event = Text | Reasoning | CallStart | CallArguments


class Update(NamedTuple):
    """What one token adds to a streamed reply, or all of a reply that is not streamed."""

    events: list[Event]
    scored: list[Scored]  # empty unless log-probabilities were asked for
    finish_reason: str | None  # at the end: `length`, `eos_token`, `stop_sequence` or `tool_calls`


# In place of updates that have one event each, all of one kind, and nothing else: that kind, and their texts.
PlainUpdates = tuple[type[Text] | type[Reasoning], list[str]]
