"""A model's files are replaced under a running server."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from tests.launcher.faulty import Faulty, generation
from tests.launcher.running import LLAMA, Launcher
from tests.support.adapters import make_adapter
from tests.support.fixtures import FIXTURES, cases
from tests.support.server import free_port

CASE = cases(LLAMA)[0]
CHANGED = "has changed since the server started"


def place(source, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(source, folder, copy_function=shutil.copyfile)


def test_a_fresh_copy_is_served_on_but_another_model_ends_the_server(tmp_path):
    model = place(LLAMA, tmp_path / "model")
    flags = ("--max-input-tokens", 77, "--max-batch-prefill-tokens", 4096)
    with Faulty(model, *flags, environ={"MODE": "production"}).wait_for_log("Ready at") as server:
        for told in ("Ignoring 'production'", "Limits: 77 input tokens", "4096 is lowered to 512", "KV cache: "):
            assert server.log.count(told) == 1
        place(LLAMA, model)
        server.router().kill()
        server.wait_until(lambda: server.log.count("Ready at") == 2, "the new router")
        server.assert_answers(CASE)

        rank = server.rank(0)
        (answer,) = server.start_together(rank, [generation(CASE)], steps=3)
        place(FIXTURES / "qwen2-moe", model)
        rank.kill()
        assert answer.result().status_code == 424
        assert (server.process.wait(60), server.survivors(), server.log.count(CHANGED)) == (1, [], 1)


@pytest.mark.slow
def test_a_router_does_not_restart_on_another_model(tmp_path):
    (link := tmp_path / "current").symlink_to(LLAMA)
    with Launcher(link).wait_for_log("Ready at") as server:
        link.unlink()
        link.symlink_to(FIXTURES / "qwen2-moe")
        server.router().kill()
        assert (server.process.wait(60), server.survivors(), server.log.count(CHANGED)) == (1, [], 1)


@pytest.mark.slow
def test_a_rank_does_not_serve_files_that_were_replaced_while_it_started(tmp_path):
    with Launcher(
        model := place(LLAMA, tmp_path / "model"), "--router", "none", "--shard-uds-path", tmp_path / "s"
    ) as server:
        server.wait_until(lambda: server.rank(0), "the rank")
        (rank := server.rank(0)).suspend()
        server.wait_for_log("Starting")  # by when the launcher has looked at the files
        place(FIXTURES / "qwen2-moe", model)
        rank.resume()
        assert (server.process.wait(120), server.log.count(CHANGED), "Shard ready" in server.log) == (1, 1, False)


@pytest.mark.slow
def test_an_adapter_that_is_replaced_on_one_node_stops_both(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(LLAMA)
    for name in "ab":
        make_adapter(base, tmp_path / name)
    shutil.copyfile(tmp_path / "a/adapter_config.json", tmp_path / "b/adapter_config.json")
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--lora-adapters"]
    with (
        Launcher(LLAMA, *flags, f"x={tmp_path}/a") as first,
        Launcher(LLAMA, *flags, f"x={tmp_path}/b", "--node-rank", 1) as second,
    ):
        first.wait_for_log("Ready at")
        assert f"Adapters: x ({tmp_path}/a)" in first.log
        make_adapter(base, tmp_path / "b", seed=1)
        first.rank(0).kill()
        for node in (first, second):
            assert (node.process.wait(120), f"Node 1: {tmp_path}/b {CHANGED}" in node.log) == (1, True)
