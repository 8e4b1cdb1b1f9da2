"""A conversation becomes a job for the shard, and each of the job's sequences a reply."""

import itertools
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from tgi_backends.text.tokenizer import Tokenizer
from tgi_router.backend.images import Images
from tgi_router.backend.jobs import Job, Sequence
from tgi_router.chat.conversation import Conversation
from tgi_router.chat.events import Event, PlainUpdates, Reasoning, Text, Update
from tgi_router.chat.reasoning.parser import ReasoningParser
from tgi_router.chat.reasoning.plan import ReasoningPlan, plan_reasoning
from tgi_router.chat.rendering import render_with_images
from tgi_router.chat.tools import CallParser, ToolPlan, plan_tools
from tgi_router.chat.tools.markup import STAND_IN
from tgi_router.inputs.prompts import refuse_if_huge
from tgi_router.inputs.validation import RequestOptions, build_requests, build_template, check_generates
from tgi_router.outputs.pieces import Piece, PieceReader
from tgi_router.service import Service


class Reply:
    """Thinking is split off first, so that a call's tag inside it is no call."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence: Sequence,
        logprobs: bool,
        plan: ToolPlan | None,
        reasoning: ReasoningPlan | None,
        starts_text: bool = False,
    ) -> None:
        stand_ins = (reasoning.markers.stand_ins if reasoning else {}) | (plan.markup.stand_ins if plan else {})
        # A parser of its own, since stop strings are looked for before the text reaches the other.
        is_thinking = ReasoningParser(reasoning).is_thinking_after if reasoning else None
        self._reader = PieceReader(tokenizer, sequence, logprobs, stand_ins, is_thinking, starts_text)
        self._hidden = dict.fromkeys(map(ord, stand_ins.values()))  # for `str.translate`
        self._calls = CallParser(plan) if plan else None
        self._thinking = ReasoningParser(reasoning) if reasoning else None
        self._separates = bool(reasoning and reasoning.separate)

    @property
    def reasoning_tokens(self) -> int:
        """Of those read so far."""
        return self._thinking.tokens if self._thinking else 0

    @property
    def stop_sequence(self) -> str | None:
        """The stop string that ended it, once all of it is read."""
        return self._reader.stop_sequence

    def whole(self) -> Update:
        """All of a finished reply."""
        return self._parse(self._reader.take() if self._thinking else [self._reader.whole()])

    def take(self) -> list[Update]:
        """One for each token that has come since the last call."""
        return [self._parse([piece]) for piece in self._reader.take()]

    def take_quickly(self) -> PlainUpdates | list[Update]:
        """As `take`, but most tokens are plain text, and then skip the parsers and their objects."""
        if (texts := self._reader.take_texts()) is None:
            return self.take()
        if not (self._calls or self._thinking):
            return Text, texts
        if all(texts) and not STAND_IN.search(joined := "".join(texts)):
            kind = self._thinking.skip(texts) if self._thinking else "answer"
            if kind == "thinking":
                return Reasoning if self._separates else Text, texts
            if kind == "answer" and (not self._calls or self._calls.passes(joined)):
                return Text, texts
        return [self._parse([Piece(text, [], None)]) for text in texts]

    def _parse(self, pieces: list[Piece]) -> Update:
        """There are several pieces only if the model thinks."""
        text, scored, reason = pieces[-1]
        if len(pieces) > 1:
            scored = [one for piece in pieces for one in piece.scored]
        events: list[Event] = []
        runs = self._split(self._thinking, pieces) if self._thinking else [("answer", text)]
        for kind, text in runs:
            if kind == "answer" and self._calls:
                events += self._calls.push(text, last=False)
            elif kind == "answer" or not self._separates:
                events.append(Text(text))
            elif kind == "thinking":
                events.append(Reasoning(text))
        if self._calls and reason:
            events += self._calls.push("", last=True)
            reason = "tool_calls" if self._calls.calls and reason != "length" else reason
        if not (events or self._calls or self._separates):
            events.append(Text(""))  # so that every chunk of a plain stream has content
        return Update(events, scored, reason)

    def _split(self, thinking: ReasoningParser, pieces: list[Piece]) -> list[tuple[str, str]]:
        """The kind and text of each run of parts."""
        parts = [part for text, _, reason in pieces for part in thinking.push(text, last=reason is not None)]
        runs = []
        for kind, run in itertools.groupby(parts, itemgetter(0)):
            text = "".join(map(itemgetter(1), run))
            if text := text if kind == "answer" and self._calls else text.translate(self._hidden):
                runs.append((kind, text))
        return runs


class PreparedChat(NamedTuple):
    job: Job
    replies: list[Reply]  # one for each choice, to read once the job runs
    characters: int  # of the prompt

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, found in the prefix cache. Known once the job has run."""
        return self.job.sequences[0].cached_tokens


def prepare_chat(
    service: Service,
    conversation: Conversation,
    options: RequestOptions,
    images: Images,
    choices: int = 1,
    logprobs: bool = False,
) -> PreparedChat:
    check_generates(service)  # before the template, which an embedding model may lack
    plan = plan_tools(service.chat, conversation)
    grammar = plan.grammar() if plan else conversation.answer_grammar
    prompt, files = render_with_images(service, conversation, plan, images)
    only_calls = bool(plan and plan.required)
    reasoning = plan_reasoning(service, conversation, prompt.text, free=not (only_calls or conversation.answer_grammar))
    if grammar and reasoning:
        grammar = reasoning.wrap(grammar, only_calls)
    options = replace(options, sampling={**options.sampling, "grammar": grammar})
    template = build_template(service, options)
    if only_calls:  # stop strings end plain text, never a call
        template.stopping_parameters.ClearField("stop_sequences")
    elif plan:
        template.stopping_parameters.stop_until = plan.format.beginning
    refuse_if_huge(service, prompt)
    job = Job(build_requests(service, template, options, prompt.ids, choices), [files] * choices)
    replies = [
        Reply(service.tokenizer, one, logprobs, plan, reasoning, service.model.has_encoder) for one in job.sequences
    ]
    return PreparedChat(job, replies, len(prompt.text))
