"""The body of `/v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tgi_router.api.translation import BY_TYPE, UP_TO_MAX_MESSAGES, UP_TO_MAX_TOOLS, Effort, TranslatedRequest, only
from tgi_router.http.bodies import Body, Count, Strings


class InputText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class InputRefusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = Field(default=None, description="Refused")
    detail: str | None = Field(default=None, description="The model's own preprocessing decides")


_ONLY_TEXT = "The model reads only text."
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
TextPart = Annotated[InputText | InputRefusal, BY_TYPE, only(*_TEXT_TYPES, remedy=_ONLY_TEXT)]
TextParts = Annotated[list[TextPart], UP_TO_MAX_MESSAGES]
Part = Annotated[
    InputText | InputRefusal | InputImage, BY_TYPE, only(*_TEXT_TYPES, remedy=_ONLY_TEXT, image="input_image")
]
Parts = Annotated[list[Part], UP_TO_MAX_MESSAGES]


class InputMessage(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "assistant", "user"]
    content: str | Parts


class InputFunctionCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class InputFunctionCallOutput(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Parts


class InputReasoning(Body):
    type: Literal["reasoning"]
    content: TextParts | None = None
    summary: TextParts | None = None


InputItem = InputMessage | InputFunctionCall | InputFunctionCallOutput | InputReasoning
_KNOWN_ITEMS = only(
    "message",
    "function_call",
    "function_call_output",
    "reasoning",
    default="message",
    remedy="This server stores nothing and runs no tools: send messages, reasoning, function calls and their outputs.",
)
_ONLY_FUNCTIONS = "This server has no built-in or custom tools: use tools of type `function`."


class FunctionTool(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, description="Calls always fit the schema")


class FunctionChoice(Body):
    type: Literal["function"]
    name: str


_FUNCTIONS = only("function", remedy=_ONLY_FUNCTIONS)


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[FunctionChoice, _FUNCTIONS]], UP_TO_MAX_TOOLS]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    schema_: dict[str, Any] = Field(alias="schema")


class TextConfig(Body):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] | None = None


class ReasoningConfig(Body):
    effort: Effort | None = None


Choice = Annotated[
    Literal["none", "auto", "required"] | Annotated[FunctionChoice | AllowedFunctions, BY_TYPE],
    only("function", "allowed_tools", remedy=_ONLY_FUNCTIONS),
]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(fail_fast=True, max_length=16),
]


class ResponsesRequest(TranslatedRequest):
    input: str | Annotated[list[Annotated[InputItem, BY_TYPE, _KNOWN_ITEMS]], UP_TO_MAX_MESSAGES] = ""
    instructions: str | None = None
    max_output_tokens: Annotated[Count, Field(gt=0)] | None = None
    tools: Annotated[list[Annotated[FunctionTool, _FUNCTIONS]], UP_TO_MAX_TOOLS] | None = None
    tool_choice: Choice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: Metadata | None = None
    store: bool | None = Field(default=None, description="Nothing is stored")
    include: Strings | None = Field(default=None, description="Log-probabilities are refused")
    top_logprobs: Count | None = Field(default=None, description="Refused")
    previous_response_id: str | None = Field(default=None, description="Refused")
    conversation: Any = Field(default=None, description="Refused")
    prompt: Any = Field(default=None, description="Refused")
    background: bool | None = Field(default=None, description="Refused")
