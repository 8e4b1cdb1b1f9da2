"""What the requests of the Responses and Messages APIs share."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo
from pydantic_core import PydanticCustomError

from tgi_router.api.openai.requests import SamplingRequest
from tgi_router.chat.conversation import Message, join_paragraphs
from tgi_router.http.bodies import Body, Priority
from tgi_router.inputs.validation import RequestOptions, require, sampling_fields
from tgi_router.service import Service
from tgi_router.settings import MAX_MESSAGES, MAX_TOOLS

BY_TYPE = Field(discriminator="type")
UP_TO_MAX_MESSAGES = Field(fail_fast=True, max_length=MAX_MESSAGES)
UP_TO_MAX_TOOLS = Field(fail_fast=True, max_length=MAX_TOOLS)
Effort = Annotated[str, Field(max_length=64, description="The chat template's `reasoning_effort`")]


def only(*types: str, remedy: str, default: str | None = None, image: str | None = None) -> BeforeValidator:
    """Refuses, by name, an object whose `type` is another. `default` is the type of one that gives none.

    `image` is one more type, for a model that takes images.
    """

    def check(value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict) or not isinstance(given := value.get("type") or default, str):
            return value
        takes_images = image and info.context and info.context["takes_images"]
        if given not in types and not (takes_images and given == image):
            words = {"given": repr(given[:60]), "remedy": f"{remedy[:-1]}, and `{image}`." if takes_images else remedy}
            raise PydanticCustomError("unsupported", "the type {given} is not supported. {remedy}", words)
        return value | {"type": given}

    return BeforeValidator(check)


class TranslatedRequest(Body):
    """These fields mean what they do in a chat completion."""

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    priority: Priority | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def read_options(self, max_tokens: int | None, stop: list[str] | None = None) -> RequestOptions:
        fields: dict[str, Any] = {**sampling_fields(self), "model": self.model, "priority": self.priority, "stop": stop}
        return SamplingRequest.model_construct(**fields).read_options(max_tokens, None)

    def model_name(self, service: Service) -> str:
        return self.model if self.model and self.model != "tgi" else service.settings.model_id


def join_turns(pieces: Iterable[Message]) -> list[Message]:
    """Neighbours with one role become one message, as templates expect. Each tool result stays its own."""
    messages: list[Message] = []
    for role, group in itertools.groupby(pieces, lambda piece: "system" if piece.role == "developer" else piece.role):
        run = list(group)
        messages += run if role == "tool" else [_join(run)]
    count = len(messages)
    require(count <= MAX_MESSAGES, f"a request has up to {MAX_MESSAGES} messages and tool results. Given: {count}")
    return messages


def _join(run: list[Message]) -> Message:
    text = join_paragraphs(piece.text for piece in run if piece.text)
    reasoning = "\n\n".join(piece.reasoning for piece in run if piece.reasoning)
    urls = tuple(url for piece in run for url in piece.image_urls)
    return Message(run[0].role, text, [call for piece in run for call in piece.calls], {}, reasoning, urls)
