"""Adapters that are loaded over HTTP, through the deaths of a rank and of the router, against peft."""

import shutil

import pytest

from tests.launcher.faulty import Faulty, token_ids
from tests.launcher.running import wait_for
from tests.support.adapters import make_adapter
from tests.support.fixtures import TOLERANCE
from tests.support.tiny_models import greedy, make_model, random_prompt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = random_prompt(10)
TOKENS = 12


def generation(name):
    parameters = {"max_new_tokens": TOKENS, "details": True, "ignore_eos": True, "adapter_id": name}
    return "/generate", {"inputs": PROMPT, "parameters": parameters}


def assert_like(answer, expected):
    assert token_ids(answer.result()) == expected[0]
    tokens = answer.result().json()["details"]["tokens"]
    assert [token["logprob"] for token in tokens] == pytest.approx(expected[1], abs=TOLERANCE)


@pytest.mark.slow
def test_two_shards_keep_loaded_adapters_through_restarts(tmp_path):
    base, folder = make_model(tmp_path / "base"), tmp_path / "in"
    old = greedy(make_adapter(base, folder / "old", 1), PROMPT, TOKENS)
    new = greedy(make_adapter(base, folder / "new", 2, r=7), PROMPT, TOKENS)
    shutil.copytree(folder / "new", folder / "doomed")
    with Faulty(tmp_path / "base", "--num-shard", 2, "--lora-adapter-dir", folder, "--api-key", "key") as server:
        http = server.wait_for_log("Ready at").http

        def load(name, path, **more):
            return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path, **more})

        def unload(name):
            return http.post("/v1/unload_lora_adapter", json={"lora_name": name})

        def listed():
            names = [model["id"] for model in http.get("/v1/models").json()["data"][1:]]
            assert names == http.get("/info").json()["lora_adapters"]
            return names

        assert load("a", "old").status_code == unload("a").status_code == 401
        http.headers["authorization"] = "Bearer key"
        assert load("a", "old").text == "Success: LoRA adapter 'a' added successfully."
        refused = [load("a", "new"), load("a", "../base", load_inplace=True), load("", "new"), load("b", "no")]
        assert [answer.status_code for answer in (*refused, unload("b"))] == [400, 400, 400, 404, 404]
        assert load("b", "old").is_success
        assert_like(server.post(*generation("b")), old)
        assert load("b", "new", load_inplace=True).is_success and load("doomed", "doomed").is_success
        assert listed() == ["a", "b", "doomed"]
        shutil.rmtree(folder / "doomed")

        victim = server.rank(1)
        on_unloaded, on_replacement = server.start_together(victim, [generation("a"), generation("b")], steps=4)
        assert unload("a").text == "Success: LoRA adapter 'a' removed successfully."
        victim.kill()
        assert_like(on_unloaded, old)
        assert_like(on_replacement, new)
        lost = server.post(*generation("doomed")).result()
        assert lost.status_code == 424 and "Load it again" in lost.text
        assert listed() == ["b"] and server.post(*generation("a")).result().status_code == 422

        ready = server.log.count("Ready at")
        server.router().kill()
        wait_for(lambda: server.log.count("Ready at") > ready, "a new router")
        assert listed() == ["b"]
        assert_like(server.post(*generation("b")), new)
        for _ in range(2):
            assert http.post("/v1/completions", json={"model": "typo", "prompt": PROMPT, "max_tokens": 1}).is_success
        wait_for(lambda: "'typo' names no loaded adapter" in server.log, "the warning")
        assert server.log.count("names no loaded adapter") == 1
