"""The declaration of the sampling parameters, and their way over the wire."""

import math

import numpy as np
import pytest

from tgi_backends.common.errors import RequestError
from tgi_backends.options.sampling import DEFAULTS, SamplingParams, http_problem
from tgi_proto.sampling import from_wire, to_wire
from tgi_proto.v3 import generate_pb2 as pb

NAMED_ALIKE = {
    "temperature": 0.5,
    "repetition_penalty": 1.25,
    "frequency_penalty": 3.0,
    "count_penalty": -0.5,
    "presence_penalty": 1.5,
    "top_p": 0.75,
    "typical_p": 0.25,
    "top_k": 7,
    "min_p": 0.125,
    "do_sample": True,
    "seed": 2**64 - 1,
    "watermark": True,
    "logit_bias": {3: -2.0},
}
LENGTHS = {"max_new_tokens": 9, "min_new_tokens": 2, "stop_until": "<call>", "stop_token_ids": [0, 5]}


def test_every_parameter_has_its_place_on_the_wire():
    others = {"grammar": ("regex", "a+"), "stop": ["x", "y"], "ignore_eos": True, "prompt_logprobs": True}
    params = SamplingParams(**NAMED_ALIKE, **LENGTHS, **others, top_n_tokens=4)
    assert [name for name, default in DEFAULTS.items() if getattr(params, name) == default] == []
    wire = pb.Request(
        parameters={**NAMED_ALIKE, "grammar": "a+", "grammar_type": pb.GRAMMAR_TYPE_REGEX},
        stopping_parameters={**LENGTHS, "stop_sequences": ["x", "y"], "ignore_eos_token": True},
        top_n_tokens=4,
        prefill_logprobs=True,
    )
    assert to_wire(vars(params)) == wire
    assert SamplingParams(**from_wire(wire, DEFAULTS)) == params


def test_a_zero_on_the_wire_is_the_default_but_for_a_seed_or_a_length():
    wire = pb.Request(parameters={"grammar": "without a type"}, stopping_parameters={"max_new_tokens": 1})
    assert SamplingParams(**from_wire(wire, DEFAULTS)) == SamplingParams(seed=0, max_new_tokens=1)
    with pytest.raises(RequestError, match="max_new_tokens"):
        SamplingParams(**from_wire(pb.Request(), DEFAULTS))


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("stop", "end", ("end",)),
        ("stop", ["", "end"], ("end",)),
        ("top_k", None, 0),
        ("top_k", np.int64(3), 3),
        ("top_p", np.float32(0.5), 0.5),
        ("temperature", 1e300, 1e6),
        ("temperature", 1e-300, 1e-6),
        ("seed", -1, 2**64 - 1),
        ("grammar", ("json", {"const": "é"}), ("json", '{"const": "é"}')),
    ],
)
def test_values_as_people_write_them(name, given, kept):
    assert getattr(SamplingParams(**{name: given}), name) == kept


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, math.nan, math.inf, "0.5", 10**400)),
        *(("top_k", value) for value in (-1, 2.5, True, 2**32)),
        *(("logit_bias", value) for value in ({"5": 1}, {5: math.nan}, [1.0])),
        *(("grammar", value) for value in ("a+", ("ebnf", "a"), ("regex", ""))),
        ("repetition_penalty", 0),
        ("presence_penalty", 1e39),
        ("top_p", 0),
        ("min_p", 1.5),
        ("max_new_tokens", 0),
        ("do_sample", "false"),
        ("stop", [1]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=f"`{name}` must be .* Given: "):
        SamplingParams(**{name: value})


def test_a_temperature_of_zero_is_greedy_whatever_else_is_set():
    assert SamplingParams(top_k=5).samples
    assert not SamplingParams(top_k=5, do_sample=True, temperature=0).samples


def test_http_clients_meet_tgis_errors_in_tgis_order():
    given = {"max_new_tokens": 0, "top_k": 0, "typical_p": 1, "top_p": 2, "frequency_penalty": 3}
    given |= {"repetition_penalty": 0, "temperature": 0}
    problems = []
    while given:
        problems.append(http_problem(given))
        given.popitem()
    assert problems == [
        "`temperature` must be strictly positive",
        "`repetition_penalty` must be strictly positive",
        "`frequency_penalty` must be >= -2.0 and <= 2.0",
        "`top_p` must be > 0.0 and < 1.0",
        "`typical_p` must be > 0.0 and < 1.0",
        "`top_k` must be strictly positive",
        "`max_new_tokens` must be strictly positive",
    ]
    assert http_problem({"count_penalty": 3}) == "`frequency_penalty` must be >= -2.0 and <= 2.0"
