"""Anthropic's answers, as the OpenAPI document describes them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(TypedDict):
    """The prompt's length is `input_tokens` plus `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class MessageEnding(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(MessageEnding):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class MessageEvent(TypedDict):
    """Its `type` is also the event's name, and decides which other fields it has."""

    type: str
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[MessageEnding | dict[str, str]]
    usage: NotRequired[MessageUsage]


class TokenCount(TypedDict):
    input_tokens: int
