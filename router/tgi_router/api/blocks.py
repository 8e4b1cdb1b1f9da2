"""A reply as consecutive blocks of reasoning, text and calls: the Responses API's items, and Anthropic's content."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tgi_router.chat.events import CallArguments, CallStart, Reasoning, Text, Update

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)
    complete: bool = False  # it has stopped, and not for the limit on tokens

    @property
    def text(self) -> str:
        """Of a call, the JSON of its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class BlockReader:
    """One block stops before the next starts. White space alone makes a block only if it is the whole reply."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self._spaces: dict[Kind, str] = {}  # held until more of their kind follows

    def read(self, update: Update) -> list[Change]:
        changes: list[Change] = []
        for event in update.events:
            match event:
                case Text(text):
                    changes += self._write("text", text)
                case Reasoning(text):
                    changes += self._write("reasoning", text)
                case CallStart(_, call_id, name):
                    changes += self._start("call", call_id, name)
                case CallArguments(_, text):
                    changes += self._extend(text)
        if update.finish_reason:
            self.finish_reason = update.finish_reason
            if not self.blocks:
                spaces = self._spaces.get("text", "")
                changes += [*self._start("text"), *self._extend(spaces)]
            self.blocks[-1].complete = update.finish_reason != "length"
            changes.append(Change("stop", self.blocks[-1]))
        return changes

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            self._spaces[kind] = self._spaces.get(kind, "") + text
            if not text.strip():
                return
            text = self._spaces[kind]
            yield from self._start(kind)
        yield from self._extend(text)

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self.blocks:
            self.blocks[-1].complete = True
            yield Change("stop", self.blocks[-1])
        self._spaces.clear()
        self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        yield Change("start", self.blocks[-1])

    def _extend(self, text: str) -> Iterator[Change]:
        if text:
            self.blocks[-1].pieces.append(text)
            yield Change("delta", self.blocks[-1], text)
