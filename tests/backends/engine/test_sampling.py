"""Sampling against transformers' logits and processors."""

import math
from collections import Counter

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tgi_backends.engine.logits_processors import base

PROMPT = cases("llama3-tied")[1]["input_ids"]
VOCABULARY = 576


def tgi_frequency(tokens, scores):
    return scores - 1.5 * torch.bincount(tokens[0], minlength=VOCABULARY) / tokens.shape[1]


def openai_penalties(tokens, scores):
    counts = torch.bincount(tokens[0, len(PROMPT) :], minlength=VOCABULARY)
    return scores + 2.0 * counts - 0.5 * (counts > 0)


def watermark(tokens, scores):
    generator = torch.Generator().manual_seed(15485863 * int(tokens[0, -1]))
    return scores + 2.0 * (torch.randperm(VOCABULARY, generator=generator).argsort() < VOCABULARY // 2)


RULES = [
    ({}, []),
    ({"repetition_penalty": 1.4}, [RepetitionPenaltyLogitsProcessor(1.4)]),
    ({"frequency_penalty": 1.5}, [tgi_frequency]),
    ({"count_penalty": -2.0, "presence_penalty": 0.5}, [openai_penalties]),
    ({"watermark": True, "repetition_penalty": 1.2}, [watermark, RepetitionPenaltyLogitsProcessor(1.2)]),
    ({"logit_bias": {7: 9.0}}, [lambda _, scores: scores + 9.0 * (torch.arange(VOCABULARY) == 7)]),
    ({"do_sample": True}, []),
    ({"temperature": 1.7}, [TemperatureLogitsWarper(1.7)]),
    ({"top_k": 4}, [TopKLogitsWarper(4)]),
    ({"top_k": 10**6}, []),
    ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
    ({"typical_p": 0.6}, [TypicalLogitsWarper(0.6)]),
    ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
    (
        {"repetition_penalty": 1.2, "temperature": 2.0, "top_k": 30, "top_p": 0.9, "typical_p": 0.8},
        [
            RepetitionPenaltyLogitsProcessor(1.2),
            TemperatureLogitsWarper(2.0),
            TopKLogitsWarper(30),
            TopPLogitsWarper(0.9),
            TypicalLogitsWarper(0.8),
        ],
    ),
]


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "llama3-tied", dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0])


@pytest.fixture(scope="module")
def engine():
    with running_engine("llama3-tied") as engine:
        yield engine


def every_rule():
    return [
        request(PROMPT, 10, seed=2**64 - 1 - index, top_n_tokens=3, **rules) for index, (rules, _) in enumerate(RULES)
    ]


def test_each_rule_gives_the_reference_distribution_in_one_batch(engine, reference):
    requests = every_rule()
    for one, output, (rules, processors) in zip(requests, generate(engine, *requests), RULES, strict=True):
        tokens = PROMPT + ids(output)
        logits = reference(tokens)
        for length, token in enumerate(output.tokens, len(PROMPT)):
            scores = logits[length - 1 : length]
            for processor in processors:
                scores = processor(torch.tensor([tokens[:length]]), scores)
            expected = scores[0].log_softmax(-1)
            assert token.logprob == pytest.approx(float(expected[token.id]), abs=TOLERANCE), rules
            best = expected.topk(3)
            assert [top.id for top in token.top] == best.indices[best.values.isfinite()].tolist(), rules
            assert one.sampling.samples or token.id == token.top[0].id
        assert output.finish.seed == (one.sampling.seed if one.sampling.samples else None)


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"kernels": "reference"},
        {"overlap": True, "max_step_tokens": 9},
        {"speculate": 3},
        {"max_total_token_num": len(PROMPT) + 30},
        {"max_total_token_num": len(PROMPT) + 30, "overlap": True},
    ],
    ids=str,
)
def test_draws_depend_on_neither_neighbours_nor_scheduling(engine, setting):
    alone = [generate(engine, one)[0] for one in every_rule()]
    with running_engine("llama3-tied", **setting) as other:
        for together, expected in zip(generate(other, *every_rule()), alone, strict=True):
            assert ids(together) == ids(expected)
            assert logprobs(together) == pytest.approx(logprobs(expected), abs=TOLERANCE)


@pytest.mark.parametrize("setting", [{"overlap": True}, {"speculate": 3}], ids=str)
def test_padded_steps_draw_the_same_with_and_without_logits_processors(engine, monkeypatch, setting):
    expected = generate(engine, *every_rule())
    monkeypatch.setattr(base, "_TOKENS_AT_ONCE", 1)  # so that the rows take turns in the buffers
    padded = {"kernels": "reference", "cuda_graphs": [4], "max_seq_length": 600, "max_step_tokens": 40}
    with running_engine("llama3-tied", **padded, **setting) as other:
        unprocessed = slice(6, 13)  # these are sampled inside the step's graph
        outputs = generate(other, *every_rule()[unprocessed])
        outputs += generate(other, *every_rule(), *(one for _ in range(3) for one in every_rule()[1:5]))
    for output, wanted in zip(outputs, expected[unprocessed] + expected + 3 * expected[1:5], strict=True):
        assert ids(output) == ids(wanted)
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=TOLERANCE)


def test_draws_follow_the_distribution_over_seeds(engine, reference):
    draws = 2000
    outputs = generate(engine, *(request(PROMPT, 1, temperature=1.5, top_k=6, seed=seed) for seed in range(draws)))
    counts = Counter(ids(output)[0] for output in outputs)
    top = (reference(PROMPT)[-1] / 1.5).topk(6)
    expected = dict(zip(top.indices.tolist(), (draws * top.values.softmax(-1)).tolist(), strict=True))
    assert counts.keys() <= expected.keys()
    # Chi-squared with five degrees of freedom, at one in a thousand.
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 20.5


def test_a_resumed_request_goes_on_as_if_undisturbed(engine):
    rules = {"temperature": 1.3, "seed": 5, "count_penalty": 0.5}
    (whole,) = generate(engine, request(PROMPT, 12, **rules))
    (rest,) = generate(engine, request(PROMPT, 12, generated_ids=tuple(ids(whole)[:5]), **rules))
    assert ids(rest) == ids(whole)[5:]
    assert rest.finish == whole.finish


@pytest.mark.parametrize("setting", [{}, {"max_step_tokens": 5}, {"max_step_tokens": 5, "overlap": True}], ids=str)
def test_prompt_logprobs_match_even_when_the_prompt_is_cached(reference, setting):
    expected = reference(PROMPT)[:-1].log_softmax(-1)
    with running_engine("llama3-tied", **setting) as engine:
        plain, scored = generate(engine, request(PROMPT), request(PROMPT, prompt_logprobs=True, top_n_tokens=2))
    first, *rest = scored.prompt_tokens
    assert plain.prompt_tokens is None
    assert [token.id for token in scored.prompt_tokens] == PROMPT
    assert math.isnan(first.logprob)
    following = expected[range(len(rest)), PROMPT[1:]].tolist()
    assert [token.logprob for token in rest] == pytest.approx(following, abs=TOLERANCE)
    assert [[top.id for top in token.top] for token in rest] == expected.topk(2).indices.tolist()
