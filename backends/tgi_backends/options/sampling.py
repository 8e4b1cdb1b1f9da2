"""How one request's tokens are sampled, and when it ends.

A parameter is declared here alone. The HTTP bodies and the shard protocol carry it under the same name.
"""

import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

from tgi_backends.common.errors import RequestError

GrammarKind = Literal["regex", "json", "lark"]

_FLOAT32_MAX = 3.4028235e38  # the protocol and the kernels carry numbers as float32


class Grammar(NamedTuple):
    kind: GrammarKind
    source: str


class Range(NamedTuple):
    words: str  # they end the sentence "`name` must be"
    holds: Callable[[Any], bool]
    normalise: Callable[[Any], Any] = lambda value: value


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: Any, most: float = _FLOAT32_MAX) -> bool:
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    return abs(int(value) if isinstance(value, Integral) else float(value)) <= most


def _number(words: str, holds: Callable[[float], bool]) -> Range:
    return Range(words, lambda value: _is_number(value, sys.float_info.max) and holds(value), float)


def _factor(words: str, holds: Callable[[float], bool]) -> Range:
    """Brought within bounds at which it neither rounds to zero nor makes logits overflow."""
    return _number(words, holds)._replace(normalise=lambda value: min(max(float(value), 1e-6), 1e6) if value else 0.0)


def _count(least: int) -> Range:
    return Range(
        f"a whole number >= {least} and < 2**32", lambda value: _is_whole(value) and least <= value < 2**32, int
    )


def _is_stop(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(stop, str) for stop in value)


def _as_stop(stop: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop))


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes) and all(map(_count(0).holds, value))


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(_is_whole(key) and _is_number(value[key]) for key in value)


def _as_bias(biases: Mapping[int, float]) -> dict[int, float] | None:
    return {int(token): float(bias) for token, bias in biases.items()} or None


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _is_grammar(value: Any) -> bool:
    match value:
        case ("json", dict(schema)):
            return _is_json(schema)
        case (kind, str(source)):
            return kind in get_args(GrammarKind) and bool(source)
    return False


def _as_grammar(pair: tuple[GrammarKind, Any]) -> Grammar:
    kind, source = pair
    return Grammar(kind, source if isinstance(source, str) else json.dumps(source, ensure_ascii=False))


_FLAG = Range("True or False", lambda value: isinstance(value, bool))
_SEED = Range("a whole number", _is_whole, lambda value: int(value) % 2**64)
_FINITE = Range("a finite number", _is_number, float)
_SHARE = _factor("> 0.0 and <= 1.0", lambda value: 0 < value <= 1)
_STOP = Range("a string or a list of strings", _is_stop, _as_stop)
_TOKEN_IDS = Range("a list of token ids", _is_token_ids, lambda ids: tuple(sorted(set(map(int, ids)))))
_BIAS = Range("a mapping from token ids to finite numbers", _is_bias, _as_bias)
_GRAMMAR = Range('a pair of "regex", "json" or "lark" and its source, as text or plain JSON', _is_grammar, _as_grammar)
# What TGI's router allows its clients, in its words. It lets `top_p` be 1.0 all the same.
_TGI_POSITIVE = Range("strictly positive", lambda value: value > 0)
_TGI_PENALTY = Range(">= -2.0 and <= 2.0", lambda value: abs(value) <= 2)
_TGI_TOP_P = Range("> 0.0 and < 1.0", lambda value: 0 < value <= 1)
_TGI_TYPICAL_P = Range("> 0.0 and < 1.0", lambda value: 0 < value < 1)
_MIN_P = _number(">= 0.0 and <= 1.0", lambda value: 0 <= value <= 1)


def _shown(value: Any) -> str:
    try:
        return f"{value!r:.100}"
    except (RecursionError, ValueError):  # nested too deeply, or a number of thousands of digits
        return f"a {type(value).__name__} too large to show"


def _parameter(default: Any, valid: Range, http: Range | None = None, http_name: str | None = None) -> Any:
    """`http` is the range for clients of the HTTP API, where that is narrower or worded otherwise."""
    return field(default=default, metadata={"valid": valid, "http": http, "http_name": http_name})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Greedy unless `do_sample`, a temperature or a filter is set. None stands for a field's default.

    Raises RequestError for a value out of range. The fields are in the order in which TGI checks them.
    """

    # 0 is greedy, whatever else is set.
    temperature: float = _parameter(1.0, _factor("a number >= 0.0", lambda value: value >= 0), _TGI_POSITIVE)
    repetition_penalty: float = _parameter(1.0, _factor("a number > 0.0", lambda value: value > 0), _TGI_POSITIVE)
    # TGI's: subtracted in proportion to a token's share of the prompt and the output.
    frequency_penalty: float = _parameter(0.0, _FINITE, _TGI_PENALTY)
    # OpenAI's `frequency_penalty`: subtracted for each time that a token is in the output.
    count_penalty: float = _parameter(0.0, _FINITE, _TGI_PENALTY, http_name="frequency_penalty")
    # Subtracted once if a token is in the output.
    presence_penalty: float = _parameter(0.0, _FINITE, _TGI_PENALTY)
    top_p: float = _parameter(1.0, _SHARE, _TGI_TOP_P)
    typical_p: float = _parameter(1.0, _SHARE, _TGI_TYPICAL_P)
    top_k: int = _parameter(0, _count(0), _TGI_POSITIVE)  # 0 keeps every token
    min_p: float = _parameter(0.0, _MIN_P, _MIN_P)
    do_sample: bool = _parameter(False, _FLAG)
    seed: int | None = _parameter(None, _SEED)  # None draws one
    watermark: bool = _parameter(False, _FLAG)
    logit_bias: Mapping[int, float] | None = _parameter(None, _BIAS)
    grammar: Grammar | None = _parameter(None, _GRAMMAR)  # noqa: RUF009

    # Lowered to what fits in the model's longest sequence. None means all that fits.
    max_new_tokens: int | None = _parameter(None, _count(1), _TGI_POSITIVE)
    min_new_tokens: int = _parameter(0, _count(0))
    stop: Sequence[str] = _parameter((), _STOP)
    # Once the output holds this text, `stop` no longer applies.
    stop_until: str = _parameter("", Range("a string", lambda value: isinstance(value, str)))
    # They end the output as EOS does, even with `ignore_eos`, and add nothing to its text.
    stop_token_ids: Sequence[int] = _parameter((), _TOKEN_IDS)
    ignore_eos: bool = _parameter(False, _FLAG)

    top_n_tokens: int = _parameter(0, _count(0))  # the likeliest tokens to list at each position
    prompt_logprobs: bool = _parameter(False, _FLAG)

    def __post_init__(self) -> None:
        for name, declared in FIELDS.items():
            value, valid = getattr(self, name), declared.metadata["valid"]
            if value is declared.default:
                continue
            if value is not None and not valid.holds(value):
                raise RequestError(f"`{name}` must be {valid.words}. Given: {_shown(value)}")
            object.__setattr__(self, name, declared.default if value is None else valid.normalise(value))

    @property
    def samples(self) -> bool:
        """False if decoding is greedy."""
        filtered = self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.typical_p < 1
        return self.temperature != 0 and (self.do_sample or self.temperature != 1 or filtered)


FIELDS = {declared.name: declared for declared in fields(SamplingParams)}
DEFAULTS = {name: declared.default for name, declared in FIELDS.items()}


def http_problem(given: Mapping[str, Any]) -> str | None:
    """TGI's message for the first of an HTTP client's values that it would refuse."""
    for name, declared in FIELDS.items():
        allowed, value = declared.metadata["http"], given.get(name)
        if allowed and value is not None and not allowed.holds(value):
            return f"`{declared.metadata['http_name'] or name}` must be {allowed.words}"
    return None
