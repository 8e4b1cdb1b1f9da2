"""How requests end, and that one's trouble is no other's."""

import math
import shutil
import time

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import collect, generate, ids, request, running_engine
from tests.support.fixtures import FIXTURES, cases
from tests.support.tiny_models import make_model
from tgi_backends.engine.mailbox import MOST_UNREAD
from tgi_backends.engine.requests import RequestError
from tgi_backends.options.sampling import Grammar

CASE = cases("llama3-tied")[0]
PROMPT = CASE["input_ids"]


@pytest.fixture(scope="module", params=[False, True], ids=["eager", "overlapped"])
def engine(request):
    with running_engine("llama3-tied", overlap=request.param) as engine:
        yield engine


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("stop", ["wo.", "tw", "."])
def test_a_stop_string_ends_the_text_even_inside_a_token(engine, stop):
    (output,) = generate(engine, request(PROMPT, 20, stop=("never", stop)))
    assert output.finish.reason == "stop_sequence"
    assert output.finish.text == CASE["text"][: CASE["text"].index(stop) + len(stop)]
    assert "".join(token.text for token in output.tokens) == output.finish.text


@pytest.mark.parametrize("eos", [571, 574, 575])
def test_each_eos_id_ends_a_request_unless_it_is_too_early_or_the_last(engine, eos):
    rules = {"logit_bias": {eos: 100.0}, "ignore_eos": False}
    at_once, delayed, last = generate(
        engine, request(PROMPT, 9, **rules), request(PROMPT, 9, min_new_tokens=3, **rules), request(PROMPT, 1, **rules)
    )
    assert (ids(at_once), at_once.finish[:3]) == ([eos], ("eos_token", "", 1))
    assert ids(delayed) == [*CASE["generated_ids"][:3], eos]
    assert last.finish.reason == "length"


def test_output_is_cut_to_the_longest_sequence():
    with running_engine("llama3-tied", max_seq_length=10) as engine:
        (output,) = generate(engine, request(PROMPT, 2**32 - 1))
    assert ids(output) == CASE["generated_ids"][: 10 - len(PROMPT)]


def test_an_unread_request_pauses_and_a_cancelled_one_frees_its_slots(engine):
    unread, cancelled = request(PROMPT, 900), request(PROMPT[::-1], 900)
    engine.add(unread)
    engine.add(cancelled)
    generate(engine, request(PROMPT, 900))
    first = engine.take([unread.id], 0)[unread.id]
    assert MOST_UNREAD <= len(first.tokens) < MOST_UNREAD + 4
    engine.cancel(cancelled.id)
    assert len(collect(engine, [unread])[0].tokens) == 900 - len(first.tokens)
    wait_until(lambda: engine.stats().slots_in_use == 0)
    assert engine.take([cancelled.id], 0) == {}


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    with running_engine("llama3-tied") as engine:
        generate(engine, *(request([*range(300), 400 + index, 5], 2) for index in range(6)))
        assert engine.stats().prefix_hit_tokens == 5 * 300


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "no tokens"),
        ([1, 576], {}, "token id 576"),
        ([-1], {}, "token id -1"),
        ([1] * 2048, {}, "at most 2047 fit"),
        ([1], {"max_new_tokens": 1, "generated_ids": (5,)}, "max_new_tokens"),
        ([1], {"logit_bias": {999: 1.0}}, "logit_bias"),
        ([1], {"adapter_id": "other"}, "adapter"),
    ],
)
def test_an_invalid_request_is_refused_at_once(engine, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        engine.add(request(prompt, **options))


def test_extreme_values_and_bad_grammars_harm_no_neighbour(engine):
    cold, penalised, bad, digits, plain = generate(
        engine,
        request(PROMPT, 20, temperature=1e-45, top_k=2**32 - 1),
        request(PROMPT, 20, repetition_penalty=1e-40, temperature=1e38),
        request(PROMPT, 20, grammar=Grammar("regex", "(")),
        request(PROMPT, 20, grammar=Grammar("regex", "[0-9]{4}"), ignore_eos=False),
        request(PROMPT, 20),
    )
    assert ids(cold) == ids(plain) == CASE["generated_ids"]
    assert penalised.finish.reason == "length"
    assert (bad.finish.reason, bad.finish.invalid) == ("error", True)
    assert (digits.finish.reason, digits.finish.text.isdigit(), len(digits.finish.text)) == ("eos_token", True, 4)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_nan_ends_only_the_request_that_met_it(tmp_path, kernels):
    make_model(tmp_path / "sound")
    shutil.copytree(tmp_path / "sound", tmp_path / "broken")
    weights = load_file(tmp_path / "sound/model.safetensors")
    weights["model.embed_tokens.weight"][576] = math.nan
    save_file(weights, tmp_path / "broken/model.safetensors")
    with running_engine(tmp_path / "sound") as engine:
        (expected,) = generate(engine, request(PROMPT))
    with running_engine(tmp_path / "broken", kernels=kernels, prefix_caching=False) as engine:
        broken, beside = generate(engine, request([3, 576, 4]), request(PROMPT))
        (in_its_slots,) = generate(engine, request(PROMPT))
    assert broken.finish.reason == "error"
    assert "not finite" in broken.finish.text
    assert ids(beside) == ids(in_its_slots) == ids(expected)


def test_closing_ends_open_requests():
    with running_engine(FIXTURES / "llama3-tied") as engine:
        engine.add(one := request(PROMPT, 2000))
    assert collect(engine, [one])[0].finish.text == "The engine has stopped: the server is shutting down"


def test_output_so_far_that_breaks_the_grammar_is_named_once(engine):
    (output,) = generate(engine, request(PROMPT, grammar=Grammar("regex", "[0-9]+"), generated_ids=(PROMPT[-1],)))
    assert (output.finish.reason, output.finish.invalid) == ("error", True)
    assert output.finish.text.lower().count("the grammar cannot be followed") == 1
