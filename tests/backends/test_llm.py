"""The offline interface, against what the fixtures' authors' code generates."""

import hashlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tgi_backends import LLM, LoadError, RequestError, SamplingParams
from tgi_backends import llm as offline
from tgi_backends.engine.requests import EngineStopped
from tgi_backends.models import TpPartModel

LLAMA, CASES = FIXTURES / "llama3-tied", cases("llama3-tied")
SMALL = {"data_type": "float32", "device": "cpu", "max_total_token_num": 4096}
TWENTY = SamplingParams(max_new_tokens=20)


@pytest.fixture(scope="module")
def llm():
    with LLM(LLAMA, **SMALL) as loaded:
        yield loaded


def assert_matches(results, expected):
    for result, case in zip(results, expected, strict=True):
        assert (result.prompt_ids, result.token_ids) == (case["input_ids"], case["generated_ids"])
        assert (result.text, result.finish_reason) == (case["text"], "length")
        assert [token.logprob for token in result.tokens] == pytest.approx(case["logprobs"], abs=TOLERANCE)


def test_more_prompts_than_the_engine_holds_come_back_in_order(llm, monkeypatch, capsys):
    monkeypatch.setattr(offline, "_MOST_OPEN", 3)
    prompts = [case[form] for form in ("prompt", "input_ids") for case in CASES]
    assert_matches(llm.generate(iter(prompts), TWENTY), 2 * CASES)
    assert f"{len(prompts)}/{len(prompts)}" in capsys.readouterr().err


def test_one_prompt_needs_no_list(llm, capsys):
    for prompt in (CASES[0]["prompt"], CASES[0]["input_ids"], torch.tensor(CASES[0]["input_ids"])):
        assert_matches(llm.generate(prompt, TWENTY, use_tqdm=False), CASES[:1])
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_each_prompt_can_have_its_own_parameters(llm):
    hot = {"temperature": 5, "max_new_tokens": 12, "ignore_eos": True}
    params = [
        SamplingParams(stop="two"),
        SamplingParams(grammar=("regex", "[0-9]{3}")),
        SamplingParams(temperature=0, top_k=9, max_new_tokens=20, prompt_logprobs=True),
        SamplingParams(**hot),
        SamplingParams(**hot),
    ]
    stopped, digits, greedy, first, second = llm.generate([CASES[0]["prompt"]] * 5, params)
    assert (stopped.text, stopped.finish_reason) == (CASES[0]["text"].partition("two")[0] + "two", "stop_sequence")
    assert re.fullmatch("[0-9]{3}", digits.text)
    assert_matches([greedy], CASES[:1])
    assert [token.id for token in greedy.prompt_tokens] == CASES[0]["input_ids"]
    assert first.seed != second.seed
    assert llm.generate(CASES[0]["prompt"], SamplingParams(**hot, seed=first.seed))[0].token_ids == first.token_ids


def test_chat_takes_one_conversation_or_many():
    (case,) = (case for case in cases("baichuan2-13b") if "messages" in case)
    params = SamplingParams(max_new_tokens=len(case["generated_ids"]))
    with LLM(FIXTURES / "baichuan2-13b", **SMALL) as llm:
        assert_matches(llm.chat(case["messages"], params) + llm.chat([case["messages"]] * 2, params), [case] * 3)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate", (["a", [576]],), "Prompt 1: .* token id 576"),
        ("generate", (["a", "a", [1] * 5000],), "Prompt 2: The input has 5000 tokens"),
        ("generate", ([{"role": "user", "content": "a"}],), "Prompt 0: .* call `chat`"),
        ("generate", (None,), "Expected a list"),
        ("generate", (["a", "b"], [TWENTY]), "one for each of 2 prompts"),
        ("generate", ("a", {"temperature": 1}), "must be a SamplingParams"),
        ("generate", (["a", "b"], [TWENTY, SamplingParams(grammar=("regex", "("))]), "Prompt 1: `grammar`"),
        ("chat", ("Hello",), "Conversation 0: A message is a dict"),
        ("chat", ([[]],), "Conversation 0: .* at least one message"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named_before_anything_runs(llm, method, arguments, message):
    before = llm._engine.stats().prompt_tokens
    with pytest.raises(RequestError, match=message):
        getattr(llm, method)(*arguments)
    assert llm._engine.stats().prompt_tokens == before


@pytest.mark.parametrize("value", [1, 0, ["a"], b"a", {1: 2}], ids=repr)
def test_a_keyword_of_the_wrong_type_is_named(llm, value):
    with pytest.raises(RequestError, match="`adapter_id` must be"):
        llm.generate("a", adapter_id=value)
    with pytest.raises(RequestError, match="`chat_template_kwargs` must"):
        llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs=value or 1)


def test_a_schema_that_is_not_json_is_named():
    circular, deep = {}, {}
    circular["items"] = circular
    for _ in range(5000):
        deep = {"items": deep}
    for schema in ({"enum": {1, 2}}, {"type": str}, {("a",): 1}, circular, deep):
        with pytest.raises(RequestError, match="`grammar` must be"):
            SamplingParams(grammar=("json", schema))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LLAMA, {"max_seq_len": 9}, "no option `max_seq_len`. Did you mean `max_seq_length`"),
        (LLAMA, {"tp_rank": 1}, "no option `tp_rank`"),
        (LLAMA / "missing", {"data_type": "float8"}, "data_type"),
        (FIXTURES, {}, "config.json"),
    ],
)
def test_a_bad_model_or_option_is_named(model, options, message):
    with pytest.raises(LoadError, match=message):
        LLM(model, **options)


def test_a_prompt_that_fails_ends_alone(tmp_path):
    shutil.copytree(FIXTURES / "llama3-tied", tmp_path, dirs_exist_ok=True)
    weights, config = load_file(LLAMA / "model.safetensors"), json.loads((LLAMA / "config.json").read_text())
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][7] = math.nan
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    with LLM(tmp_path, **SMALL) as llm:
        failed, beside = llm.generate([[7], CASES[0]["prompt"]], TWENTY)
    assert (failed.finish_reason, failed.text) == ("error", "")
    assert "not finite" in failed.error
    assert_matches([beside], CASES[:1])


def test_ctrl_c_cancels_and_leaves_the_model_usable(llm, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    step, once = TpPartModel.step, iter([True])

    def interrupted_step(model, plan):
        if next(once, False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return step(model, plan)

    monkeypatch.setattr(TpPartModel, "step", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 8, SamplingParams(max_new_tokens=2000, ignore_eos=True))
    assert_matches(llm.generate(CASES[0]["prompt"], TWENTY), CASES[:1])
    stats = llm._engine.stats()
    assert (stats.running, stats.waiting, stats.slots_in_use) == (0, 0, 0)


def test_a_hub_id_loads_and_closing_frees_the_model(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--org--model", hashlib.sha1(b"").hexdigest()
    shutil.copytree(LLAMA, repository / "snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with LLM("org/model", revision=commit, **SMALL) as llm:
        assert_matches(llm.generate(CASES[0]["prompt"], TWENTY), CASES[:1])
        runner, thread = weakref.ref(llm._engine._model.runner), llm._engine._thread
    assert (runner(), thread.is_alive()) == (None, False)
    llm.close()
    with pytest.raises(EngineStopped, match="closed"):
        llm.generate("a")


def test_the_package_and_its_sampling_parameters_need_no_torch():
    script = "import sys, tgi_backends; tgi_backends.SamplingParams(top_k=1); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_two_shards_give_the_same_tokens_and_leave_nothing_behind():
    before = (psutil.Process().children(), os.sched_getaffinity(0))
    with LLM(LLAMA, world_size=2, **SMALL) as llm:
        assert_matches(llm.generate([case["prompt"] for case in CASES], TWENTY), CASES)
        with pytest.raises(LoadError, match="Close the other LLM"):
            LLM(LLAMA, world_size=2)
    assert (psutil.Process().children(), os.sched_getaffinity(0)) == before
    assert not torch.distributed.is_initialized()
