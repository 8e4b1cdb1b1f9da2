"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tgi_router.api.translation import BY_TYPE, UP_TO_MAX_MESSAGES, UP_TO_MAX_TOOLS, Effort, TranslatedRequest, only
from tgi_router.http.bodies import Body, Count, Strings

_ONLY_TEXT = "The model reads only text."


class TextBlockParam(Body):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[Annotated[TextBlockParam, only("text", remedy=_ONLY_TEXT)]], UP_TO_MAX_MESSAGES]


class Base64Source(Body):
    type: Literal["base64"]
    media_type: str | None = Field(default=None, description="The file itself tells")
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlockParam(Body):
    type: Literal["image"]
    source: Annotated[
        Base64Source | UrlSource,
        BY_TYPE,
        only("base64", "url", remedy="This server stores no files: send `base64` or a `url`."),
    ]


ResultBlock = Annotated[TextBlockParam | ImageBlockParam, BY_TYPE, only("text", remedy=_ONLY_TEXT, image="image")]
ResultBlocks = Annotated[list[ResultBlock], UP_TO_MAX_MESSAGES]


class ThinkingBlockParam(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlockParam(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlockParam(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | ResultBlocks | None = None
    is_error: bool | None = None


BlockParam = TextBlockParam | ImageBlockParam | ThinkingBlockParam | ToolUseBlockParam | ToolResultBlockParam
_KNOWN_BLOCKS = only(
    "text",
    "thinking",
    "redacted_thinking",
    "tool_use",
    "tool_result",
    remedy="The model reads only `text`, `thinking`, `tool_use` and `tool_result` blocks.",
    image="image",
)


class MessageParam(Body):
    role: Literal["system", "assistant", "user"]
    content: str | Annotated[list[Annotated[BlockParam, BY_TYPE, _KNOWN_BLOCKS]], UP_TO_MAX_MESSAGES]


class ToolParam(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]


_OWN_TOOLS = only("custom", default="custom", remedy="This server has no built-in tools: give an `input_schema`.")


class ToolChoiceParam(Body):
    type: Literal["none", "tool", "any", "auto"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Body):
    type: Literal["disabled", "adaptive", "between_tools", "enabled"]
    budget_tokens: Count | None = Field(default=None, description="Not enforced: `max_tokens` bounds the thinking too")


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TranslatedRequest):
    messages: Annotated[list[MessageParam], UP_TO_MAX_MESSAGES]
    system: str | TextBlocks | None = None
    tools: Annotated[list[Annotated[ToolParam, _OWN_TOOLS]], UP_TO_MAX_TOOLS] | None = None
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(default=None, description="An older name for `output_config.format`")
    mcp_servers: Any = Field(default=None, description="Refused")
    container: Any = Field(default=None, description="Refused")


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[Count, Field(gt=0, description="Lowered to what fits")]
    stop_sequences: Strings | None = None
