"""OpenAI's request bodies, widened to take TGI's forms too."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tgi_router.api.openai.formats import FormatFields
from tgi_router.http.bodies import IN_SLICES, Biases, Body, Count, Priority, Prompts, Strings, TokenIds
from tgi_router.inputs.validation import RequestOptions, require, sampling_fields
from tgi_router.settings import MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS


class StreamOptions(Body):
    include_usage: bool | None = None


class SamplingRequest(FormatFields):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    min_new_tokens: Count | None = Field(default=None, description="Another name for `min_tokens`")
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    priority: Priority | None = None
    logit_bias: Biases | Annotated[list[float], Field(fail_fast=True), IN_SLICES] | None = Field(
        None, description="Biases by token id. TGI's list form is ignored, as in TGI"
    )

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def count_choices(self) -> int:
        require(self.n is None or 0 < self.n <= MAX_CHOICES, f"`n` must be > 0 and <= {MAX_CHOICES}. Given: {self.n}")
        return self.n or 1

    def read_options(self, max_tokens: int | None, top_n: int | None, **others: Any) -> RequestOptions:
        """`others` are further sampling parameters."""
        require(0 <= (self.top_p or 0) <= 1, "`top_p` must be >= 0.0 and <= 1.0")
        sampling = sampling_fields(self) | {
            "do_sample": self.temperature != 0 and self.top_p != 0,
            "top_k": None if self.top_k in (-1, 0) else self.top_k,
            "frequency_penalty": None,  # that name is TGI's penalty, which differs from OpenAI's
            "count_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias if isinstance(self.logit_bias, dict) else None,
            "max_new_tokens": max_tokens,
            "min_new_tokens": self.min_tokens or self.min_new_tokens,
            "stop": self.stops,
            "top_n_tokens": top_n,
            **others,
        }
        if not sampling["do_sample"]:  # to the shard, any filter means sampling
            sampling |= dict.fromkeys(("temperature", "top_p", "top_k", "min_p"))
        return RequestOptions(sampling, model=self.model, priority=self.priority)


class CompletionRequest(SamplingRequest):
    prompt: Prompts
    echo: bool | None = None
    logprobs: Count | bool | None = None
    best_of: Count | None = None
    suffix: str | None = Field(default=None, description="What follows the completion, for models that fill in")

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False  # 0 asks for those of the chosen tokens

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and self.has_logprobs

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0


class OpenBody(Body):
    """Keeps unknown fields, for the chat template."""

    model_config = ConfigDict(extra="allow")

    @property
    def extra(self) -> dict[str, Any]:
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}


class ContentPart(OpenBody):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = Field(default=None, description='`{"url": URL}` or the URL, for a model that takes images')


class CalledFunction(OpenBody):
    name: str
    arguments: Any = None


class PastToolCall(OpenBody):
    function: CalledFunction


class Message(OpenBody):
    role: str
    content: str | Annotated[list[ContentPart], Field(fail_fast=True, max_length=MAX_MESSAGES)] | None = None
    tool_calls: Annotated[list[PastToolCall], Field(fail_fast=True, max_length=MAX_MESSAGES)] | None = None
    function_call: CalledFunction | None = None


class FunctionDefinition(OpenBody):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = Field(default=None, description="TGI's name for `parameters`")


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionName(Body):
    name: str


class NamedTool(Body):
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(fail_fast=True, max_length=MAX_TOOLS)]


class AllowedToolsChoice(Body):
    allowed_tools: AllowedTools


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)] | None = None
    tool_choice: str | NamedTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    tool_prompt: str | None = Field(default=None, description="Replaces the instruction that explains the tools")
    functions: Annotated[list[FunctionDefinition], Field(fail_fast=True, max_length=MAX_TOOLS)] | None = None
    function_call: str | FunctionName | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    separate_reasoning: bool | None = Field(default=None, description="Puts thinking in `reasoning_content`")
    reasoning_effort: str | None = None
