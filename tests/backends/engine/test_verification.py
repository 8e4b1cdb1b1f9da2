"""Drafts under logits processors, and a grammar's forced tokens: the answer is that of one token a step."""

import json
import random
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engines import collect, generate, ids, logprobs, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tests.support.t5 import write_t5
from tests.support.tiny_models import ABSENT, make_model
from tgi_backends.engine.loop import StepLoop
from tgi_backends.engine.speculation.forced import ForcedTokens
from tgi_backends.options.sampling import Grammar
from tgi_backends.text.grammar import GrammarCompiler, GrammarError, Matcher

PROMPT = cases("llama3-tied")[1]["input_ids"]
FIELDS = {"the name": {"type": "string", "maxLength": 4}, "~|~|": {"type": "boolean"}, "other": {"enum": [10, 2]}}
ROWS = {"type": "array", "minItems": 9, "items": {"properties": FIELDS, "required": list(FIELDS), "type": "object"}}
SCHEMA = Grammar("json", json.dumps(ROWS))
RUN = "~|" * 5  # the fixtures' tokenizers can split it in only one way
FORCED = Grammar("regex", r"([a-z](~\|){5}){3}")
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 1.5, "count_penalty": 0.4, "presence_penalty": -0.7}
RULES = [
    {},
    PENALTIES,
    {"watermark": True},
    {"logit_bias": {7: 4.0, 571: 100.0}, "min_new_tokens": 17, "ignore_eos": False},
    {"grammar": SCHEMA},
    {"grammar": SCHEMA, "watermark": True, **PENALTIES},
    {"grammar": FORCED, "ignore_eos": False},
    {"grammar": Grammar("regex", r"(~\|)+"), "logit_bias": {571: 100.0}, "min_new_tokens": 9, "ignore_eos": False},
    {"grammar": FORCED, "stop": ("|~|",)},
    {"grammar": Grammar("lark", 'start: ("~|~" some)+\nsome[max_tokens=2]: /[a-z]+/')},  # it cannot be rolled back
]


def every_rule():
    draws = [{}, {"temperature": 1.2, "top_p": 0.95}]
    each = [rules | draw for rules in RULES for draw in draws]
    return [request(PROMPT, 40, seed=seed, top_n_tokens=2, **rules) for seed, rules in enumerate(each)]


def answers(outputs):
    return [(output.tokens, output.finish) for output in outputs]


def without_drafts(engine, *requests):
    with patch.object(ForcedTokens, "guess", lambda *_: []):
        return generate(engine, *requests)


def count_steps(engine, *requests):
    engine._between_steps(engine.take_step_times)
    outputs = generate(engine, *requests)
    return outputs, len(engine._between_steps(engine.take_step_times))


def assert_alike(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert (ids(output), output.finish) == (ids(wanted), wanted.finish)
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=TOLERANCE)


@pytest.fixture(scope="module")
def engine():
    with running_engine("llama3-tied") as running:
        yield running


@pytest.fixture(scope="module")
def plain(engine):
    outputs = without_drafts(engine, *every_rule())
    assert "error" not in {output.finish.reason for output in outputs}
    return outputs


@contextmanager
def drafting(outputs):
    """Draft the next tokens of `outputs`, by seed, with a random one in place of every fourth."""
    rng, read = random.Random(0), StepLoop.read_queued

    def read_and_draft(loop):
        if not loop._queued:
            return
        read(loop)
        for generation in loop._generations.values():
            sequence, constraint = generation.sequence, generation.constraint
            sequence.draft = draft = []
            for token in ids(outputs[generation.seed])[len(sequence.tokens) - len(PROMPT) :][:5]:
                guess = token if rng.randrange(4) else rng.randrange(576)
                if constraint and not constraint.allows(draft, guess):
                    break
                draft.append(guess)

    with patch.object(StepLoop, "read_queued", read_and_draft):
        yield


def test_every_rule_gives_the_same_bits_whatever_is_drafted(engine, plain):
    before = engine.stats()
    with drafting(plain):
        assert answers(generate(engine, *every_rule())) == answers(plain)
    accepted = engine.stats().accepted_draft_tokens - before.accepted_draft_tokens
    assert 200 < accepted < engine.stats().draft_tokens - before.draft_tokens - 100


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"speculate": 3},
        {"draft_model": str(FIXTURES / "llama3-tied"), "adaptive_speculation": False, "overlap": True},
        {"overlap": True},
        {"max_total_token_num": len(PROMPT) + 70, "max_step_tokens": 24},
        {"max_total_token_num": len(PROMPT) + 70, "overlap": True},
        {"kernels": "reference", "cuda_graphs": [4], "max_seq_length": 600, "max_step_tokens": 40, "overlap": True},
    ],
    ids="+".join,
)
def test_forced_tokens_change_no_answer(plain, setting):
    with running_engine("llama3-tied", **setting) as other:
        outputs, stats = generate(other, *every_rule()), other.stats()
    assert stats.accepted_draft_tokens
    assert bool(stats.preemptions) == ("max_total_token_num" in setting)
    if "kernels" in setting:  # PyTorch's sums depend on the batch
        assert_alike(outputs, plain)
    else:
        assert answers(outputs) == answers(plain)


def test_forced_tokens_have_the_logprobs_of_the_masked_reference(engine):
    before = engine.stats().accepted_draft_tokens
    (output,) = generate(engine, request(PROMPT, 60, grammar=SCHEMA))
    assert engine.stats().accepted_draft_tokens > before + 10
    reference = AutoModelForCausalLM.from_pretrained(FIXTURES / "llama3-tied", dtype=torch.float32)
    logits = reference(torch.tensor([PROMPT + ids(output)])).logits[0, len(PROMPT) - 1 : -1].detach()
    matcher = GrammarCompiler(engine.tokenizer, 576).compile(*SCHEMA)
    for token, row in zip(output.tokens, logits, strict=True):
        banned = torch.from_numpy(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little") == 0)
        best = row.masked_fill(banned, -torch.inf).log_softmax(0).max(0)
        assert (token.id, token.logprob) == (best.indices, pytest.approx(float(best.values), abs=TOLERANCE))
        matcher.advance(token.id)


# Each letter or EOS takes a step, which also checks the run before it. With overlap, a run's first token is being
# sampled by the time that the run is seen.
@pytest.mark.parametrize(("overlap", "most"), [(False, 4), (True, 7)])
def test_a_forced_run_costs_one_step(overlap, most):
    with running_engine("llama3-tied", overlap=overlap) as engine:
        (output,), steps = count_steps(engine, request(PROMPT, 40, ignore_eos=False, grammar=FORCED))
    assert (output.finish.text.count(RUN), len(output.tokens)) == (3, 34)
    assert steps <= most


def test_a_models_own_split_is_learnt():
    with running_engine("llama3-tied") as engine:
        letters = [engine.tokenizer.encode(letter, False)[0] for letter in "the"]
        assert len(engine.tokenizer.encode("the", False)) < 3
        options = {"grammar": Grammar("regex", "(the~)+"), "logit_bias": dict.fromkeys(letters, 100.0)}
        generate(engine, request(PROMPT, 40, **options))
        (output,), steps = count_steps(engine, request(PROMPT, 30, **options))
    assert (ids(output)[:3], steps) == (letters, 2)


def test_a_few_forced_tokens_do_not_hold_up_a_large_overlapped_batch():
    requests = [request([5], 12, grammar=Grammar("regex", r"([a-z]~\|~)+")), *(request([5], 20) for _ in range(40))]
    with running_engine("llama3-tied", overlap=True) as engine:
        with patch.object(StepLoop, "step", return_value=False):  # so that all start together
            for one in requests:
                engine.add(one)
            while engine._between_steps(lambda: len(engine._grammars)):
                pass
        engine._between_steps(engine.stats)
        collect(engine, requests)
        assert engine.stats().draft_tokens == 0
        generate(engine, requests[0])
        assert engine.stats().draft_tokens


def test_a_limit_met_inside_a_draft_ends_the_request_where_it_would_have(engine, monkeypatch):
    advance, (bang,) = Matcher.advance, engine.tokenizer.encode("!", False)

    def advance_within_limits(matcher, token):
        if token == bang:
            raise GrammarError("too complex")
        advance(matcher, token)

    monkeypatch.setattr(Matcher, "advance", advance_within_limits)
    failing, other = generate(engine, request(PROMPT, grammar=Grammar("regex", r"~\|~\|!~\|")), request(PROMPT))
    assert "".join(token.text for token in failing.tokens) == "~|~|!"
    assert (failing.finish[:2], other.finish.reason) == (("error", "`grammar`: too complex"), "length")


def assert_forcing_keeps_the_answer(engine, prompt):
    def requests():
        return [request(prompt, 70, grammar=grammar, temperature=0.9, **PENALTIES) for grammar in (SCHEMA, FORCED)]

    assert_alike(generate(engine, *requests()), without_drafts(engine, *requests()))


@pytest.mark.parametrize("overlap", [False, True])
def test_forced_runs_cross_a_beacons_windows(overlap):
    with running_engine("beacon-llama", overlap=overlap) as engine:
        assert_forcing_keeps_the_answer(engine, range(5, 25))
        assert engine.stats().accepted_draft_tokens > 20


def test_forced_runs_follow_an_encoder(tmp_path):
    write_t5(tmp_path)
    with running_engine(tmp_path) as engine:
        assert_forcing_keeps_the_answer(engine, range(5, 25))
        assert engine.stats().accepted_draft_tokens > 20


@pytest.mark.slow
def test_a_cache_that_cannot_roll_back_gets_no_draft(tmp_path):
    make_model(tmp_path, "mamba", **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "head_dim"], ABSENT))
    with running_engine(tmp_path) as engine:
        (output,) = generate(engine, request(PROMPT[:5], 12, grammar=FORCED))
        assert RUN in output.finish.text
        assert engine.stats().draft_tokens == 0
