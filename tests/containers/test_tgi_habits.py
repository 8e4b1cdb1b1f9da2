"""Stacks that were written for TGI start with only the image changed."""

import re

import pytest

from tests.containers.engine import docker
from tests.containers.model import CASE, LLAMA, assert_answers, fill_cache
from tgi_launcher.commands import LAUNCHER_VARIABLES

SHARED_ENV = """\ufeff# For every service of the stack
MODEL_ID=/model
ENV=production
MODE=production
VERSION=2.4.1
DEBUG=1
LOG_LEVEL=Warning
ROUTER=openrouter
HOSTNAME=chat.example.com
RANK=3
WORLD_SIZE=8
WEB_CONCURRENCY=auto
PROMETHEUS_PORT=9090
PROMETHEUS_MULTIPROC_DIR=/var/run/metrics
HF_HUB_ENABLE_HF_TRANSFER=1
HTTP_PROXY=http://127.0.0.1:9
http_proxy=http://127.0.0.1:9
API_KEY="open sesame"
POSTGRES_PASSWORD='pa$$word'
"""


def test_port_80_with_curl_as_the_health_check(written_for_tgi):
    check = {"test": ["CMD", "curl", "-f", "http://localhost:80/health"], "interval": "2s", "retries": 120}
    with written_for_tgi(healthcheck=check) as stack:
        stack.up()["tgi"].wait_until_healthy()
        assert_answers(stack)


def test_hostname_left_as_the_containers_id(written_for_tgi):
    with written_for_tgi() as stack:
        server = stack.up().wait_until_healthy()["tgi"]
        assert server.id.startswith(server.exec("printenv", "HOSTNAME"))
        assert server.exec("curl", "-fsS", "http://tgi/info")
        assert_answers(stack)


def test_variables_that_compose_leaves_empty(written_for_tgi):
    names = [*LAUNCHER_VARIABLES, "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT"]
    names += ["LOG_LEVEL", "CUDA_VISIBLE_DEVICES", "PREFIX_CACHING", "ATTENTION", "OMP_NUM_THREADS", "SM_NUM_GPUS"]
    with written_for_tgi(environment=dict.fromkeys(names, "${NOT_SET:-}")) as stack:
        assert_answers(stack.up().wait_until_healthy())


def test_a_whole_shared_env_file(written_for_tgi, tmp_path):
    (tmp_path / "shared.env").write_text(SHARED_ENV, newline="\r\n")
    with written_for_tgi(env_file="shared.env", command=[]) as stack:
        assert_answers(stack.up().wait_until_healthy(), {"Authorization": "Bearer open sesame"})
        assert "tgi_request_success 1" in stack.http.get("/metrics").text
        assert all(re.search(f"WARNING.*{name}", stack["tgi"].log) for name in ("MODE", "ROUTER"))


@pytest.mark.parametrize(("cache", "mount"), [("", "/data"), ("hub", "/data"), ("", "/data/hub")])
def test_a_cache_that_tgi_filled_as_root(written_for_tgi, cpu_image, tmp_path, cache, mount):
    fill_cache(tmp_path / "volume" / cache)
    before = sorted((tmp_path / "volume").rglob("*"))
    spec = {"command": ["--model-id", "org/model"], "volumes": [f"./volume:{mount}"], "user": "54321"}
    with written_for_tgi(**spec, environment={"HF_ENDPOINT": "http://127.0.0.1:9"}) as stack:
        assert_answers(stack.up().wait_until_healthy())
    assert sorted((tmp_path / "volume").rglob("*")) == before


def test_two_shards_with_the_default_shared_memory(written_for_tgi):
    with written_for_tgi(environment={"NUM_SHARD": "2", "DTYPE": "float32"}) as stack:
        assert_answers(stack.up().wait_until_healthy())
        assert stack["tgi"].exec("df", "--output=size", "-h", "/dev/shm").split() == ["Size", "64M"]
        assert "rank 1" in stack["tgi"].log


def test_threads_and_the_kv_cache_fit_cpus_and_mem_limit(written_for_tgi, tmp_path):
    """The model claims a context whose cache alone would take 3 GiB."""
    config = (LLAMA / "config.json").read_text()
    (tmp_path / "config.json").write_text(re.sub(r'("max_position_embeddings": )\d+', r"\g<1>8000000", config))
    volumes = [f"{LLAMA}:/model:ro", "./config.json:/model/config.json:ro"]
    with written_for_tgi(cpus=1, mem_limit="1500m", volumes=volumes) as stack:
        assert_answers(stack.up().wait_until_healthy())
        info = stack.http.get("/info").json()
        assert info["kernels"].endswith(" 1 thread)")
        bytes_per_token = 3 * 2 * 2 * 16 * 2  # layers, keys and values, heads, their size, bfloat16
        assert 100 << 20 < info["max_total_tokens"] * bytes_per_token < 1000 << 20


def test_sagemakers_serve_argument(written_for_tgi):
    with written_for_tgi(port=8080, command=["serve"], environment={"HF_MODEL_ID": "/model"}) as stack:
        assert stack.up().wait_until_healthy().http.get("/ping").status_code == 200
        body = {"inputs": CASE["prompt"], "parameters": {"max_new_tokens": len(CASE["generated_ids"])}}
        assert stack.http.post("/invocations", json=body).json()[0]["generated_text"].endswith(CASE["text"])


def test_the_benchmark_through_docker_exec(written_for_tgi):
    with written_for_tgi() as stack:
        server = stack.up().wait_until_healthy()["tgi"]
        tables = docker("exec", server.id, "text-generation-benchmark", "--tokenizer-name", "/model", "--runs", "2")
        assert re.findall(r"^\| Decode +\| (\d+)", tables, re.M) == ["1", "2", "4", "8", "16", "32"]
