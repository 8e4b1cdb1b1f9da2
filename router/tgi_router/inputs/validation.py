"""Every route's parameters become a request to the shard here, under TGI's rules, in TGI's order and words."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.grammars import Grammar, check_length
from tgi_router.inputs.prompts import too_long
from tgi_router.service import Service
from tgi_router.settings import (
    MAX_ECHOED_SCORES,
    MAX_LOGIT_BIASES,
    MAX_MODEL_CHARACTERS,
    MAX_REPEATED_GRAMMAR_CHARACTERS,
    MAX_STOP_CHARACTERS,
)

# TGI checks no more of `max_new_tokens` than this, so its clients send large values to mean "all that fits".
_CHECKED_NEW_TOKENS = 1024
# Factors travel as float32, where 0 means "off", and dividing logits by them must not overflow.
_LEAST_FACTOR, _GREATEST_FACTOR = 1e-6, 1e6


@dataclass(frozen=True)
class Options:
    """None means that the client did not say."""

    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None  # TGI's
    count_penalty: float | None = None  # OpenAI's `frequency_penalty`
    presence_penalty: float | None = None
    logit_bias: Mapping[str, float] | None = None
    watermark: bool = False
    seed: int | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    top_n_tokens: int | None = None
    prompt_logprobs: bool = False
    grammar: Grammar | None = None
    adapter_id: str | None = None
    model: str | None = None  # OpenAI's: an adapter's id, or any other name for the base model
    priority: int | None = None


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInput(message)


def check_alternatives(service: Service, field: str, given: int | None) -> None:
    """For OpenAI's names of `top_n_tokens`."""
    most = service.settings.max_top_n_tokens
    require((given or 0) <= most, f"`{field}` must be <= {most}, the server's --max-top-n-tokens. Given: {given}")


def build_template(service: Service, options: Options) -> pb.Request:
    """A request that lacks only its prompt, its length and its seed."""
    settings = service.settings
    require(not service.model.embeds, f"{settings.model_id} is an embedding model: use /embed or /v1/embeddings")
    parameters = _read_sampling(options)
    require(options.max_new_tokens != 0, "`max_new_tokens` must be strictly positive")
    stops, most_stops = len(options.stop), settings.max_stop_sequences
    require(stops <= most_stops, f"`stop` supports up to {most_stops} stop sequences. Given: {stops}")
    longest = max(map(len, options.stop), default=0)
    require(
        longest <= MAX_STOP_CHARACTERS, f"a stop sequence has up to {MAX_STOP_CHARACTERS} characters. Given: {longest}"
    )
    top_n, most_top_n = options.top_n_tokens or 0, settings.max_top_n_tokens
    require(top_n <= most_top_n, f"`top_n_tokens` must be >= 0 and <= {most_top_n}. Given: {top_n}")
    if options.logit_bias:
        parameters.logit_bias.update(_read_logit_bias(options.logit_bias, service.model.vocab_size))
    if options.grammar:
        require(not settings.disable_grammar_support, "grammar is not supported")
        check_length(options.grammar.source)
        parameters.grammar_type, parameters.grammar = options.grammar
    if options.model and options.model not in (settings.model_id, *service.model.adapter_ids):
        size = len(options.model)  # every chunk of a chat repeats it
        require(size <= MAX_MODEL_CHARACTERS, f"`model` has up to {MAX_MODEL_CHARACTERS} characters. Given: {size}")
    stopping = pb.StoppingCriteriaParameters(
        stop_sequences=[stop for stop in options.stop if stop],
        ignore_eos_token=options.ignore_eos,
        min_new_tokens=options.min_new_tokens,
    )
    return pb.Request(
        parameters=parameters,
        stopping_parameters=stopping,
        top_n_tokens=top_n,
        prefill_logprobs=options.prompt_logprobs,
        adapter_id=_read_adapter(options, service.model.adapter_ids),
        priority=options.priority,
    )


def _read_adapter(options: Options, loaded: Sequence[str]) -> str | None:
    if options.adapter_id and options.adapter_id not in loaded:
        choices = f"one of {', '.join(loaded)}" if loaded else "left out, since the server has no --lora-adapters"
        raise InvalidInput(f"`adapter_id` must be {choices}. Given: {options.adapter_id[:100]!r}")
    return options.adapter_id or (options.model if options.model in loaded else None)


def build_requests(
    service: Service, template: pb.Request, options: Options, prompt: list[int], copies: int = 1
) -> list[pb.Request]:
    """Copies draw from consecutive seeds, so that they differ yet can be repeated. The first scores the prompt."""
    size = len(options.grammar.source) if options.grammar else 0
    require(
        size * copies <= MAX_REPEATED_GRAMMAR_CHARACTERS,
        f"a grammar's characters times `n` or `best_of` must be <= {MAX_REPEATED_GRAMMAR_CHARACTERS}. "
        f"Given: {size} times {copies}",
    )
    max_new_tokens = _fit_length(service, len(prompt), options.max_new_tokens)
    least = options.min_new_tokens or 0
    require(least <= max_new_tokens, f"`min_new_tokens` must be <= {max_new_tokens}. Given: {least}")
    seed = secrets.randbits(64) if options.seed is None else options.seed
    requests = [pb.Request(input_ids=prompt) for _ in range(copies)]
    for offset, request in enumerate(requests):
        request.MergeFrom(template)
        request.stopping_parameters.max_new_tokens = max_new_tokens
        request.parameters.seed = (seed + offset) % 2**64
        request.prefill_logprobs = template.prefill_logprobs and not offset
    return requests


def count_echoed_scores(requests: Sequence[pb.Request], choices: int) -> int:
    """How many scores of prompts an answer lists, if each prompt has `choices`. Refuses to repeat too many."""
    scores = sum(len(one.input_ids) * (one.top_n_tokens + 1) for one in requests if one.prefill_logprobs)
    require(
        choices == 1 or scores * choices <= MAX_ECHOED_SCORES,
        f"the prompt's scores, with their alternatives, times `n` or `best_of` must be <= {MAX_ECHOED_SCORES}. "
        f"Given: {scores} times {choices}",
    )
    return scores * choices


def _fit_length(service: Service, prompt: int, wanted: int | None) -> int:
    require(prompt, "`inputs` cannot be empty")
    total = service.model.max_total_tokens
    checked = min(wanted or 0, _CHECKED_NEW_TOKENS)
    if prompt + checked > total:
        raise InvalidInput(
            f"`inputs` tokens + `max_new_tokens` must be <= {total}. "
            f"Given: {prompt} `inputs` tokens and {checked} `max_new_tokens`",
            code="context_length_exceeded",
        )
    if prompt > service.model.max_input_tokens:
        raise too_long(service.model.max_input_tokens, prompt)
    return min(wanted or total, total - prompt)


def _read_sampling(options: Options) -> pb.NextTokenChooserParameters:
    for name, factor in (("temperature", options.temperature), ("repetition_penalty", options.repetition_penalty)):
        require(factor is None or factor > 0, f"`{name}` must be strictly positive")
    penalties = (
        ("frequency_penalty", options.frequency_penalty or options.count_penalty),
        ("presence_penalty", options.presence_penalty),
    )
    for name, penalty in penalties:
        require(abs(penalty or 0) <= 2, f"`{name}` must be >= -2.0 and <= 2.0")
    require(options.top_p is None or 0 < options.top_p <= 1, "`top_p` must be > 0.0 and < 1.0")
    require(options.typical_p is None or 0 < options.typical_p < 1, "`typical_p` must be > 0.0 and < 1.0")
    require(options.top_k is None or options.top_k > 0, "`top_k` must be strictly positive")
    require(0 <= (options.min_p or 0) <= 1, "`min_p` must be >= 0.0 and <= 1.0")
    return pb.NextTokenChooserParameters(
        do_sample=options.do_sample,
        temperature=_factor(options.temperature),
        top_k=options.top_k,
        top_p=_factor(options.top_p),
        typical_p=_factor(options.typical_p),
        min_p=options.min_p,
        repetition_penalty=_factor(options.repetition_penalty),
        frequency_penalty=options.frequency_penalty,
        count_penalty=options.count_penalty,
        presence_penalty=options.presence_penalty,
        watermark=options.watermark,
    )


def _factor(value: float | None) -> float:
    return 1.0 if value is None else min(max(value, _LEAST_FACTOR), _GREATEST_FACTOR)


def _read_logit_bias(biases: Mapping[str, float], vocab_size: int) -> dict[int, float]:
    require(len(biases) <= MAX_LOGIT_BIASES, f"`logit_bias` has up to {MAX_LOGIT_BIASES} entries. Given: {len(biases)}")
    for key, bias in biases.items():
        known = key.isascii() and key.isdigit() and len(key) <= 10 and int(key) < vocab_size
        require(known, f"`logit_bias` keys must be token ids < {vocab_size}. Given: {key[:20]!r}")
        require(abs(bias) <= 100, f"`logit_bias` values must be >= -100 and <= 100. Given: {bias}")
    return {int(key): bias for key, bias in biases.items()}
