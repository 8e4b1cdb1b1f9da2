"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from starlette.responses import Response

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.openai.answers import (
    AssistantMessage,
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    Delta,
    TopLogprob,
    Usage,
)
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.backend.jobs import Sequence
from tgi_router.chat.rendering import render_conversation
from tgi_router.chat.tools import CallParser, ToolPlan, plan_tools
from tgi_router.inputs.prompts import refuse_if_huge
from tgi_router.inputs.validation import build_requests, build_template, check_alternatives
from tgi_router.outputs.pieces import Candidate, ChoiceReader, ChunkWriter, Piece, Scored, new_envelope, new_usage
from tgi_router.pipeline.context import RequestContext
from tgi_router.pipeline.events import EventStream
from tgi_router.service import Service
from tgi_router.slices import serialised


class PreparedChat(NamedTuple):
    requests: list[pb.Request]
    plan: ToolPlan | None
    characters: int


async def chat_completions(context: RequestContext, value: Any) -> Response:
    """Answer a conversation."""
    body, service = await context.read(ChatRequest, value), context.service
    context.count()
    choices = body.count_choices()
    context.reserve(choices)
    requests, plan, characters = await context.prepare(lambda: read_chat(service, body, choices))
    job = context.start(requests, bool(body.stream))
    writers = [_Choice(service, index, sequence, body, plan) for index, sequence in enumerate(job.sequences)]
    model = body.model if body.model and body.model != "tgi" else service.settings.model_id
    envelope = new_envelope(service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model)

    def usage() -> Usage:
        return new_usage(job.sequences[0].prompt_length, sum(one.result.generated_tokens for one in job.sequences))

    if body.stream:
        chunks = ChunkWriter(envelope, job, usage if body.includes_usage else None)

        def write() -> bytes:
            return chunks.join([chunks.chunk(choice) for writer in writers for choice in writer.stream()])

        return EventStream(context, job, characters, write)
    await job.finished()
    used = usage()
    written = await context.write(lambda: [serialised(writer.whole()) for writer in writers])
    answer = {**envelope, "choices": written, "usage": used}
    return context.timed_response(answer, characters, used["prompt_tokens"], used["completion_tokens"])


def read_chat(service: Service, body: ChatRequest, choices: int) -> PreparedChat:
    check_alternatives(service, "top_logprobs", body.top_logprobs)
    plan = plan_tools(service.chat, body)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = body.read_options(max_tokens, body.top_logprobs, plan.grammar() if plan else body.read_format())
    template = build_template(service, options)
    if plan and plan.required:  # stop strings end plain text, never a call
        template.stopping_parameters.ClearField("stop_sequences")
    elif plan:
        template.stopping_parameters.stop_until = plan.format.beginning
    prompt = render_conversation(service, body, plan)
    refuse_if_huge(service, prompt)
    return PreparedChat(build_requests(service, template, options, prompt.ids, choices), plan, len(prompt.text))


class _Choice:
    def __init__(
        self, service: Service, index: int, sequence: Sequence, body: ChatRequest, plan: ToolPlan | None
    ) -> None:
        self._index = index
        self._scores = bool(body.logprobs)
        stops = [] if plan and plan.required else body.stops
        self._reader = ChoiceReader(service.tokenizer, sequence, stops, self._scores)
        self._parser = CallParser(plan) if plan else None
        self._started = False

    def whole(self) -> ChatChoice:
        choice = self._write(self._reader.whole())
        delta, reason = choice["delta"], choice["finish_reason"]
        assert reason
        message: AssistantMessage = {"role": "assistant", "content": delta.get("content", "")}
        if calls := delta.get("tool_calls"):
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                {"id": call["id"], "type": "function", "function": call["function"]} for call in calls
            ]
        return {"index": self._index, "message": message, "logprobs": choice["logprobs"], "finish_reason": reason}

    def stream(self) -> Iterator[ChatChunkChoice]:
        for piece in self._reader.pieces():
            if not self._started:
                # Once, and alone: OpenAI's helpers join all roles, and count a first chunk's logprobs twice.
                self._started = True
                opening: Delta = {"role": "assistant", "content": ""}
                yield {"index": self._index, "delta": opening, "logprobs": None, "finish_reason": None}
            choice = self._write(piece)
            if choice["delta"] or choice["logprobs"] or choice["finish_reason"]:
                yield choice

    def _write(self, piece: Piece) -> ChatChunkChoice:
        text, scored, reason = piece
        delta: Delta = {"content": text}
        if self._parser:
            text, calls = self._parser.push(text, reason is not None)
            delta = {"content": text} if text else {}
            if calls:
                delta["tool_calls"] = calls
            if reason == "stop" and self._parser.calls:
                reason = "tool_calls"
        logprobs = _write_logprobs(scored) if self._scores else None
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _write_logprobs(scored: list[Scored]) -> ChatLogprobs:
    return {
        "content": [{**_write_token(token), "top_logprobs": list(map(_write_token, top))} for token, top, _ in scored]
    }


def _write_token(token: Candidate) -> TopLogprob:
    return {"token": token.name, "logprob": token.logprob, "bytes": list(token.data)}
