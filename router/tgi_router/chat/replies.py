"""A conversation becomes a job for the shard, and each of the job's sequences a reply."""

from dataclasses import replace
from typing import NamedTuple

from tgi_router.backend.jobs import Job
from tgi_router.chat.conversation import Conversation
from tgi_router.chat.events import Text, Update
from tgi_router.chat.rendering import render_conversation
from tgi_router.chat.tools import CallParser, ToolPlan, plan_tools
from tgi_router.inputs.prompts import refuse_if_huge
from tgi_router.inputs.validation import RequestOptions, build_requests, build_template
from tgi_router.outputs.pieces import Piece, PieceReader
from tgi_router.service import Service


class Reply:
    def __init__(self, reader: PieceReader, plan: ToolPlan | None) -> None:
        self._reader = reader
        self._parser = CallParser(plan) if plan else None
        self.reasoning_tokens = 0  # of those read so far

    @property
    def stop_sequence(self) -> str | None:
        """The stop string that ended it, once all of it is read."""
        return self._reader.stop_sequence

    def whole(self) -> Update:
        """All of a finished reply."""
        return self._parse(self._reader.whole())

    def take(self) -> list[Update]:
        """One for each token that has come since the last call."""
        return [self._parse(piece) for piece in self._reader.take()]

    def _parse(self, piece: Piece) -> Update:
        text, scored, reason = piece
        if not self._parser:
            return Update([Text(text)], scored, reason)
        events = self._parser.push(text, last=reason is not None)
        return Update(events, scored, "tool_calls" if self._parser.calls and reason not in (None, "length") else reason)


class PreparedChat(NamedTuple):
    job: Job
    replies: list[Reply]  # one for each choice, to read once the job runs
    characters: int  # of the prompt

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, found in the prefix cache. Known once the job has run."""
        return self.job.sequences[0].cached_tokens


def prepare_chat(
    service: Service, conversation: Conversation, options: RequestOptions, choices: int = 1, logprobs: bool = False
) -> PreparedChat:
    plan = plan_tools(service.chat, conversation)
    grammar = plan.grammar() if plan else conversation.answer_grammar
    options = replace(options, sampling={**options.sampling, "grammar": grammar})
    template = build_template(service, options)
    if plan and plan.required:  # stop strings end plain text, never a call
        template.stopping_parameters.ClearField("stop_sequences")
    elif plan:
        template.stopping_parameters.stop_until = plan.format.beginning
    prompt = render_conversation(service.chat, conversation, plan)
    refuse_if_huge(service, prompt)
    job = Job(build_requests(service, template, options, prompt.ids, choices))
    replies = [Reply(PieceReader(service.tokenizer, sequence, logprobs), plan) for sequence in job.sequences]
    return PreparedChat(job, replies, len(prompt.text))
