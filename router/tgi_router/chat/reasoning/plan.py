"""Whether one reply may think, and the grammar that lets it."""

import json
import re
from typing import NamedTuple

from tgi_backends.options.sampling import Grammar
from tgi_backends.text.grammar import as_lark
from tgi_router.chat.conversation import Conversation
from tgi_router.chat.reasoning.formats import Markers, find_markers
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.grammars import check_length
from tgi_router.service import Service

_START_RULE = re.compile(r"^start(?=\s*:)", re.MULTILINE)
_ANSWER = "reasoning_answer"


class ReasoningPlan(NamedTuple):
    markers: Markers
    separate: bool  # the thinking is kept out of the answer's text
    opened: bool  # the prompt ends inside the thinking
    closed: bool  # the prompt ends after it, which is how templates turn it off
    free: bool  # the answer may be any text

    def wrap(self, grammar: Grammar, only_calls: bool) -> Grammar:
        """A grammar for the thinking, and then for what `grammar` allows."""
        spoken, rules = self.markers.spoken, _Rules(self.markers)
        may_think = self.free or not self.closed
        has_frame = bool(spoken.answer_opening) and not only_calls
        if not (may_think or has_frame):
            return grammar
        reply = _ANSWER
        if has_frame:
            framed = f"{rules.marker(spoken.answer_opening)} {_ANSWER} ({rules.marker(spoken.answer_closing)})?"
            reply = f"({_ANSWER} | {framed})"
        starts = [] if self.opened else [reply]
        if may_think:
            begun = "" if self.opened else f"{rules.marker(spoken.opening, after_space=True)} "
            begun += f"({' | '.join(['REASONING_TEXT', *(f'<[{token}]>' for token in self.markers.inner_ids)])})*"
            starts.append(f"{begun} {rules.closing()} {rules.marker(spoken.header)} REASONING_GAP? {reply}")
            if self.free:  # it may end without closing its thinking, as it could with no grammar
                starts.append(begun)
        return Grammar("lark", "\n".join([f"start: {' | '.join(starts)}", *rules.lines, _answer_rules(grammar)]))


def plan_reasoning(service: Service, conversation: Conversation, prompt: str, free: bool) -> ReasoningPlan | None:
    """None if all that the model writes is its answer."""
    markers, separate = find_markers(service.chat, service.tokenizer), conversation.separate_reasoning
    separate = service.settings.separate_reasoning if separate is None else separate
    # Thinking that stayed in the text would spoil a constrained answer, and so would a model that is taken to think.
    if not ((markers.known or separate) if free else (markers.known and separate)):
        return None
    written, ending = markers.written, prompt.rstrip()
    opened, closed = ending.endswith(written.opening), ending.endswith(written.closing)
    if begun := conversation.continued_text.strip():
        opened = begun.rfind(written.opening) > begun.rfind(written.closing)
        if not (opened or closed):
            return None
    elif written.answer_opening and ending.endswith(written.answer_opening):
        return None
    return ReasoningPlan(markers, separate, opened, closed, free)


class _Rules:
    """Markers in Lark. Plain text is a lazy lexeme, which wins once complete over free text that could go on."""

    def __init__(self, markers: Markers) -> None:
        self._ids = {stand_in: token for token, stand_in in markers.stand_ins.items()}
        self._closing = markers.spoken.closing
        # White space is bounded, or a model could write it for ever.
        self.lines = ["REASONING_TEXT: /(?s:.+)/", r"REASONING_GAP: /\n{1,2}/"]

    def marker(self, marker: str, after_space: bool = False) -> str:
        symbols = []
        for part in filter(None, re.split("([\ud800-\udfff])", marker)):
            if part in self._ids:
                symbols.append(f"{'REASONING_GAP? ' * after_space}<[{self._ids[part]}]>")
            else:
                symbols.append(self._lazy(r"/[ \n]{0,2}/ " * after_space + json.dumps(part)))
            after_space = False
        return " ".join(symbols)

    def closing(self) -> str:
        if self._closing in self._ids:
            return self.marker(self._closing)
        return self._lazy(f"/(?s:.*)/ {json.dumps(self._closing)}")

    def _lazy(self, pattern: str) -> str:
        name = f"reasoning_marker_{len(self.lines)}"
        self.lines.append(f"{name}[lazy]: {pattern}")
        return name


def _answer_rules(grammar: Grammar) -> str:
    if grammar.kind == "lark":
        return _START_RULE.sub(_ANSWER, grammar.source)
    check_length(grammar.source)
    try:
        return as_lark(grammar.kind, grammar.source, _ANSWER)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the {grammar.kind} grammar is invalid: {error}") from None
