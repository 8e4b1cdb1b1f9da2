"""The bodies of TGI's own routes. Ranges are checked later, since TGI words those errors itself."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from tgi_router.api.grammars import JsonGrammar, JsonSchemaGrammar, RegexGrammar
from tgi_router.http.bodies import Biases, Body, Count, Priority, Strings, TokenIds

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class GenerateParameters(Body):
    do_sample: bool = False
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    top_p: float | None = None
    typical_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Biases | None = None
    watermark: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    best_of: Count | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    stop: Strings = Field(default=[])
    ignore_eos: bool = False
    truncate: Count | None = None
    grammar: Annotated[RegexGrammar | JsonGrammar | JsonSchemaGrammar, Field(discriminator="type")] | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Count | None = None
    adapter_id: str | None = Field(default=None, description="One of the server's LoRA adapters")
    priority: Priority | None = None


class GenerateRequest(Body):
    inputs: str | TokenIds
    parameters: GenerateParameters = Field(default_factory=lambda: GenerateParameters(do_sample=True))


class CompatGenerateRequest(GenerateRequest):
    stream: bool = False


class TokenizeRequest(Body):
    inputs: str


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class Ending(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None


class SequenceDetails(Ending):
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class GenerateResponse(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(Ending):
    input_length: int


class StreamResponse(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None


class SimpleToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(TypedDict):
    tokenize_response: list[SimpleToken]
    templated_text: str
