"""Every route's parameters become a request to the shard here, under TGI's rules, in TGI's order and words."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from loguru import logger

from tgi_backends.options.sampling import FIELDS, SamplingParams, http_problem
from tgi_proto.sampling import to_wire
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.bodies import Body
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.grammars import check_length
from tgi_router.inputs.prompts import too_long
from tgi_router.service import Service
from tgi_router.settings import (
    MAX_ECHOED_SCORES,
    MAX_LOGIT_BIASES,
    MAX_MODEL_CHARACTERS,
    MAX_REPEATED_GRAMMAR_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_TOKEN_IDS,
    OPENAI_TOP_N_TOKENS,
)

# TGI checks no more of `max_new_tokens` than this, so its clients send large values to mean "all that fits".
_CHECKED_NEW_TOKENS = 1024


@dataclass(frozen=True)
class RequestOptions:
    """What a client asks for, before it is checked. None means that it did not say."""

    sampling: Mapping[str, Any]  # by the names of `SamplingParams`
    adapter_id: str | None = None
    model: str | None = None  # OpenAI's: an adapter's id, or any other name for the base model
    priority: int | None = None
    most_top_n: int = OPENAI_TOP_N_TOKENS  # the API's own limit, which --max-top-n-tokens replaces


def sampling_fields(body: Body) -> dict[str, Any]:
    """Those of a body's fields that have the name of a sampling parameter."""
    return {name: value for name, value in body if name in FIELDS}


def require(condition: object, message: str, flag: str | None = None) -> None:
    """`flag` is the one that sets the limit, if the condition is such a limit."""
    if not condition:
        raise InvalidInput(message, flag=flag)


def check_alternatives(service: Service, field: str, given: int | None) -> None:
    """For OpenAI's names of `top_n_tokens`."""
    most = _most_top_n(service, OPENAI_TOP_N_TOKENS)
    require((given or 0) <= most, f"`{field}` must be <= {most}, the server's --max-top-n-tokens. Given: {given}")


def _most_top_n(service: Service, unless_set: int) -> int:
    return unless_set if service.settings.max_top_n_tokens is None else service.settings.max_top_n_tokens


def check_generates(service: Service) -> None:
    model_id = service.settings.model_id
    require(not service.model.embeds, f"{model_id} is an embedding model: use /embed or /v1/embeddings")


def build_template(service: Service, options: RequestOptions) -> pb.Request:
    """A request that lacks only its prompt, its length and its seed."""
    settings = service.settings
    check_generates(service)
    template = to_wire(vars(_read_sampling(service, options.sampling, options.most_top_n)))
    if options.model and options.model not in (settings.model_id, *service.model.adapter_ids):
        size = len(options.model)  # every chunk of a chat repeats it
        require(size <= MAX_MODEL_CHARACTERS, f"`model` has up to {MAX_MODEL_CHARACTERS} characters. Given: {size}")
        if service.model.adapter_ids:
            _warn_of_unknown_model(options.model)
    template.MergeFrom(
        pb.Request(adapter_id=_read_adapter(options, service.model.adapter_ids), priority=options.priority)
    )
    return template


@lru_cache(256)
def _warn_of_unknown_model(name: str) -> None:
    """Once for each name, since it may as well be a client's placeholder as a misspelt adapter."""
    logger.warning("`model` {!r:.100} names no loaded adapter, so the base model answers", name)


def _read_adapter(options: RequestOptions, loaded: Sequence[str]) -> str | None:
    if options.adapter_id and options.adapter_id not in loaded:
        choices = f"one of {', '.join(loaded)}" if loaded else "left out, since the server has no --lora-adapters"
        raise InvalidInput(f"`adapter_id` must be {choices}. Given: {options.adapter_id[:100]!r}")
    return options.adapter_id or (options.model if options.model in loaded else None)


def build_requests(
    service: Service, template: pb.Request, options: RequestOptions, prompt: list[int], copies: int = 1
) -> list[pb.Request]:
    """Copies get consecutive seeds, so that they differ yet can be repeated. Only the first has prompt logprobs."""
    size = len(grammar.source) if (grammar := options.sampling.get("grammar")) else 0
    require(
        size * copies <= MAX_REPEATED_GRAMMAR_CHARACTERS,
        f"a grammar's characters times `n` or `best_of` must be <= {MAX_REPEATED_GRAMMAR_CHARACTERS}. "
        f"Given: {size} times {copies}",
    )
    max_new_tokens = _fit_length(service, len(prompt), template.stopping_parameters.max_new_tokens)
    least = template.stopping_parameters.min_new_tokens
    require(least <= max_new_tokens, f"`min_new_tokens` must be <= {max_new_tokens}. Given: {least}")
    seed = secrets.randbits(64) if options.sampling.get("seed") is None else template.parameters.seed
    requests = [pb.Request(input_ids=prompt) for _ in range(copies)]
    for offset, request in enumerate(requests):
        request.MergeFrom(template)
        request.stopping_parameters.max_new_tokens = max_new_tokens
        request.parameters.seed = (seed + offset) % 2**64
        request.prefill_logprobs = template.prefill_logprobs and not offset
    return requests


def count_echoed_scores(requests: Sequence[pb.Request], choices: int) -> int:
    """How many prompt logprobs an answer lists, if each prompt has `choices`. Refuses to repeat too many."""
    scores = sum(len(one.input_ids) * (one.top_n_tokens + 1) for one in requests if one.prefill_logprobs)
    require(
        choices == 1 or scores * choices <= MAX_ECHOED_SCORES,
        f"the prompt's scores, with their alternatives, times `n` or `best_of` must be <= {MAX_ECHOED_SCORES}. "
        f"Given: {scores} times {choices}",
    )
    return scores * choices


def _fit_length(service: Service, prompt: int, wanted: int) -> int:
    """`wanted` is 0 for all that fits."""
    require(prompt, "`inputs` cannot be empty")
    total = service.model.max_total_tokens
    checked = min(wanted, _CHECKED_NEW_TOKENS)
    if prompt + checked > total:
        raise InvalidInput(
            f"`inputs` tokens + `max_new_tokens` must be <= {total}. "
            f"Given: {prompt} `inputs` tokens and {checked} `max_new_tokens`",
            code="context_length_exceeded",
            flag="--max-total-tokens",
        )
    if prompt > service.model.max_input_tokens:
        raise too_long(service.model.max_input_tokens, prompt)
    return min(wanted or total, total - prompt)


def _read_sampling(service: Service, given: Mapping[str, Any], most_top_n: int) -> SamplingParams:
    """The parameters' own ranges come first, and then this server's limits."""
    if problem := http_problem(given):
        raise InvalidInput(problem)
    settings, stops = service.settings, given.get("stop") or ()
    most_stops = settings.max_stop_sequences
    require(
        len(stops) <= most_stops,
        f"`stop` supports up to {most_stops} stop sequences. Given: {len(stops)}",
        "--max-stop-sequences",
    )
    longest = max(map(len, stops), default=0)
    require(
        longest <= MAX_STOP_CHARACTERS, f"a stop sequence has up to {MAX_STOP_CHARACTERS} characters. Given: {longest}"
    )
    top_n, most_top_n = given.get("top_n_tokens") or 0, _most_top_n(service, most_top_n)
    require(
        top_n <= most_top_n, f"`top_n_tokens` must be >= 0 and <= {most_top_n}. Given: {top_n}", "--max-top-n-tokens"
    )
    _check_stop_token_ids(given.get("stop_token_ids") or (), service.model.vocab_size)
    biases = _read_logit_bias(given.get("logit_bias") or {}, service.model.vocab_size)
    if grammar := given.get("grammar"):
        require(not settings.disable_grammar_support, "grammar is not supported", "--disable-grammar-support")
        check_length(grammar.source)
    return SamplingParams(**{**given, "logit_bias": biases})


def _check_stop_token_ids(ids: Sequence[int], vocab_size: int) -> None:
    require(len(ids) <= MAX_STOP_TOKEN_IDS, f"`stop_token_ids` has up to {MAX_STOP_TOKEN_IDS} ids. Given: {len(ids)}")
    largest = max(ids, default=0)
    require(largest < vocab_size, f"`stop_token_ids` must be token ids < {vocab_size}. Given: {largest}")


def _read_logit_bias(biases: Mapping[str, float], vocab_size: int) -> dict[int, float]:
    require(len(biases) <= MAX_LOGIT_BIASES, f"`logit_bias` has up to {MAX_LOGIT_BIASES} entries. Given: {len(biases)}")
    for key, bias in biases.items():
        known = key.isascii() and key.isdigit() and len(key) <= 10 and int(key) < vocab_size
        require(known, f"`logit_bias` keys must be token ids < {vocab_size}. Given: {key[:20]!r}")
        require(abs(bias) <= 100, f"`logit_bias` values must be >= -100 and <= 100. Given: {bias}")
    return {int(key): bias for key, bias in biases.items()}
