"""A token that makes NaN fails its own request and no other, with the prefix cache on."""

import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import generate, ids, request, running_engine
from tests.support.fixtures import FIXTURES, cases
from tgi_backends.engine import poison

BAD = 7
CASE = cases("llama3-tied")[0]
PROMPT, EXPECTED = CASE["input_ids"], CASE["generated_ids"][:4]


def broken_copy(name, folder):
    """Only the input embedding is broken, so the fixture's answers hold for prompts without the token."""
    shutil.copytree(FIXTURES / name, folder)
    (path,) = folder.glob("*.safetensors")
    weights = load_file(path)
    (key,) = (key for key in weights if key.endswith("embed_tokens.weight"))
    config = folder / "config.json"
    if '"tie_word_embeddings": true' in config.read_text():
        config.write_text(config.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false'))
        weights["lm_head.weight"] = weights[key].clone()
    weights[key][BAD] = math.inf
    save_file(weights, path)
    return folder


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return broken_copy("llama3-tied", tmp_path_factory.mktemp("poison") / "model")


def assert_fails(output):
    assert (output.finish.reason, output.tokens) == ("error", [])
    assert "not finite" in output.finish.text


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"overlap": True}, {"speculate": 2}], ids=str)
@pytest.mark.parametrize("together", [False, True])
def test_a_prefix_is_good_after_or_beside_a_bad_ending(broken, options, together):
    for length in (1, 2, len(PROMPT) // 2, len(PROMPT)):
        bad, good = request([*PROMPT[:length], BAD, 9]), request(PROMPT, 4)
        with running_engine(broken, **options) as engine:
            first, second = generate(engine, bad, good) if together else generate(engine, bad) + generate(engine, good)
            assert engine.stats().slots_in_use == 0
        assert_fails(first)
        assert ids(second) == EXPECTED


def test_what_others_cached_survives_a_bad_request(broken):
    with running_engine(broken) as engine:
        generate(engine, request(PROMPT, 1))
        assert_fails(*generate(engine, request([*PROMPT, BAD])))
        (again,) = generate(engine, request(PROMPT, 4))
    assert (ids(again), again.prefill.cached_tokens) == (EXPECTED, len(PROMPT) - 1)


@pytest.mark.parametrize("rules", [{}, {"watermark": True}, {"repetition_penalty": 1.3}], ids=str)
def test_entries_that_were_spoilt_unseen_cost_one_request_a_second_try(broken, monkeypatch, rules):
    """As when the bad request is cancelled before its result."""
    with running_engine("llama3-tied") as engine:
        (expected,) = generate(engine, request(PROMPT, 4, **rules))
    with running_engine(broken, kernels="reference", overlap=True) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(poison, "after_nan", lambda *_: None)
            assert_fails(*generate(engine, request([*PROMPT, BAD])))
        outputs = [generate(engine, request(PROMPT, 4, **rules))[0] for _ in range(3)]
        admitted = engine.stats().prompt_tokens
    assert list(map(ids, outputs)) == [ids(expected)] * 3
    assert admitted == 5 * len(PROMPT) + 1
    assert outputs[2].prefill.cached_tokens == len(PROMPT) - 1


def test_an_embedding_is_good_beside_a_bad_one(tmp_path):
    case = cases("mistral-embedding")[0]
    with running_engine(broken_copy("mistral-embedding", tmp_path / "model"), kernels="reference") as engine:
        with pytest.raises(RuntimeError, match="not finite"):
            engine.embed([[*case["input_ids"], BAD], case["input_ids"]])
        (vector,) = engine.embed([case["input_ids"]])
    assert vector / (vector @ vector) ** 0.5 == pytest.approx(case["embedding"], abs=2e-3)
