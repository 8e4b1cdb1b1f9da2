"""TGI's routers and launcher over our shards."""

import base64
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks.pictures import with_longest_edge
from tests.launcher.running import BIN, LLAMA, Launcher
from tests.routers.programs import programs
from tests.support.fixtures import FIXTURES, SMOLLM, cases
from tests.support.server import free_port
from tests.support.vision import picture, saved
from tgi_backends.hub.locate import locate_model
from tgi_backends.options.schema import Options
from tgi_launcher.tgi_router import TgiRouter

FLAGS = ("--num-shard", 2, "--dtype", "float32", "--max-total-tokens", 1024, "--max-batch-prefill-tokens", 128)
TOPICS = ("The capital of France is", "def fibonacci(n):", "Once upon a time, ", "1, 2, 3, 4,", "日本の首都は")


def workload():
    """32 clients as (prompt, parameters, manner)."""
    draw = random.Random(4)
    greedy = ({}, {"repetition_penalty": 1.3}, {"stop": ["\n"]}, {"decoder_input_details": True}, {"watermark": True})
    sampled = ({"do_sample": True, "seed": 7}, {"temperature": 0.8, "top_k": 20, "seed": 1}, {"top_p": 0.9, "seed": 2})
    for number in range(32):
        prompt = "The ferry leaves at dawn and returns at dusk. " * draw.choice((0, 0, 2, 20)) + draw.choice(TOPICS)
        parameters = draw.choice(greedy + sampled) | {"max_new_tokens": draw.randint(1, 24)}
        manner = (
            "plain" if "decoder_input_details" in parameters else ("plain", "stream", "stream", "leave")[number % 4]
        )
        yield prompt, parameters | ({"max_new_tokens": 500} if manner == "leave" else {}), manner


def run_workload(launcher):
    def client(job):
        prompt, parameters, manner = job
        if manner == "plain":
            return launcher.generate(prompt, **parameters)["generated_text"]
        body = {"inputs": prompt, "parameters": parameters}
        with httpx.stream("POST", f"{launcher.url}/generate_stream", json=body, timeout=240) as response:
            events = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
            return next(events)["token"]["id"] if manner == "leave" else list(events)[-1]["generated_text"]

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(client, workload()))


@pytest.fixture(scope="module")
def built_in_answers():
    snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    with Launcher(SMOLLM, *FLAGS).wait_until_healthy() as launcher:
        return run_workload(launcher)


@pytest.mark.parametrize("router", programs("TGI_ROUTER"))
def test_32_clients_get_what_the_built_in_router_gives(router, built_in_answers):
    with Launcher(SMOLLM, *FLAGS, "--router", router).wait_until_healthy() as launcher:
        assert run_workload(launcher) == built_in_answers
        assert httpx.get(f"{launcher.url}/info").json()["model_id"] == SMOLLM
        assert httpx.get(f"{launcher.url}/health", timeout=60).is_success
        launcher.process.terminate()
        assert (launcher.process.wait(120), launcher.errors(), launcher.survivors()) == (0, [], [])


@pytest.mark.parametrize("model", ["baichuan-13b", "gguf-llama3-tied"])
@pytest.mark.parametrize("router", programs("TGI_ROUTER"))
def test_the_router_counts_tokens_with_the_exported_tokenizer(router, model):
    case = cases(FIXTURES / model)[0]
    flags = (
        "--router",
        router,
        "--dtype",
        "float32",
        "--kernels",
        "reference",
        "--max-input-tokens",
        len(case["input_ids"]),
    )
    with Launcher(FIXTURES / model, *flags).wait_until_healthy() as launcher:
        launcher.assert_answers(case)
        one_more = httpx.post(f"{launcher.url}/generate", json={"inputs": case["prompt"] + " the"})
        assert one_more.status_code == 422
        assert f"Given: {len(case['input_ids']) + 1}" in one_more.text
        launcher.wait_until(launcher.errors, "the router's own error in our log")


@pytest.mark.parametrize("router", programs("TGI_ROUTER"))
def test_grammars_work_and_a_bad_one_spares_a_running_stream(router):
    if "disable_grammar_support" not in TgiRouter.inspect(Options(router=str(router)), os.environ).takes:
        pytest.skip("this router has no grammars")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    bad = {"inputs": "a", "parameters": {"max_new_tokens": 5, "grammar": {"type": "regex", "value": "(["}}}
    lasting = {"inputs": "The ferry " * 50, "parameters": {"max_new_tokens": 1000, "repetition_penalty": 0.5}}
    with Launcher(LLAMA, "--router", router, "--dtype", "float32").wait_until_healthy() as launcher:
        answer = launcher.generate("The ferry", max_new_tokens=200, grammar={"type": "json", "value": schema})
        assert json.loads(answer["generated_text"])["ok"] in (True, False)
        alone = httpx.post(f"{launcher.url}/generate", json=bad, timeout=60)
        assert (alone.status_code, "regex" in alone.text) == (424, True)
        with httpx.stream("POST", f"{launcher.url}/generate_stream", json=lasting, timeout=240) as response:
            events = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
            next(events)
            in_company = httpx.post(f"{launcher.url}/generate", json=bad, timeout=240)
            assert [event["token"]["special"] for event in events] == [False] * 999
        assert in_company.status_code == 424 or in_company.json()["generated_text"] == ""


@pytest.mark.parametrize("router", programs("TGI_ROUTER"))
def test_pictures_get_what_the_built_in_router_gives(router, tmp_path):
    if "prometheus_port" not in TgiRouter.inspect(Options(router=str(router)), os.environ).takes:
        pytest.skip("this router may be older than Idefics 3")
    model = with_longest_edge(locate_model("HuggingFaceTB/SmolVLM-256M-Instruct", report=print), tmp_path, 512)
    photo = saved(Image.frombytes("RGB", (200, 150), random.Random(0).randbytes(90_000)))  # too long if read as text
    prompts = [
        f"<|im_start|>User:![](data:image/png;base64,{base64.b64encode(file).decode()})Describe it.\nAssistant:"
        for file in (photo, picture(0), picture(1, (30, 70)))
    ]

    def answers(*flags):
        with Launcher(model, "--dtype", "float32", *flags).wait_until_healthy() as server, ThreadPoolExecutor() as pool:
            return list(pool.map(lambda text: server.generate(text, max_new_tokens=12)["generated_text"], prompts))

    assert answers("--router", router) == answers()


@pytest.mark.parametrize("program", programs("TGI_LAUNCHER"))
def test_tgis_launcher_runs_our_shards(program, tmp_path):
    """Its own router must lie beside it. It has no flag for float32, so this compares the first token only."""
    environ = {"PATH": os.pathsep.join([str(program.parent), str(BIN), os.defpath]), "USAGE_STATS": "off"}
    flags = ("--num-shard", 2, "--shard-uds-path", tmp_path / "s", "--master-port", free_port())
    with Launcher(LLAMA, *flags, environ=environ, program=program).wait_until_healthy() as launcher:
        case = cases(LLAMA)[0]
        assert (
            launcher.generate(case["prompt"], max_new_tokens=5)["details"]["tokens"][0]["id"]
            == case["generated_ids"][0]
        )
        assert launcher.log.count("Shard ready") == 4  # its line and ours, relayed, for each rank
        launcher.process.terminate()
        assert (launcher.process.wait(120), launcher.errors(), launcher.survivors()) == (0, [], [])
