"""The stacks in deploy/, with published clients."""

import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from huggingface_hub import InferenceClient
from openai import OpenAI

from tests.containers import images
from tests.containers.engine import DEPLOY, docker
from tests.containers.model import CASE, assert_answers
from tests.launcher.running import wait_for
from tests.routers.programs import programs

KEY = {"Authorization": "Bearer key"}


def test_the_cpu_stack_downloads_and_serves_on_a_read_only_root(shipped):
    with shipped("cpu", {"API_KEY": "key"}) as stack:
        server = stack.up()["server"].wait_until_healthy()
        assert server.exec("id", "-u") == "1000"
        assert server.inspect()["HostConfig"]["ReadonlyRootfs"]
        assert stack.http.post("/generate", json={"inputs": "a"}).status_code == 401
        assert_answers(stack, KEY)
        count = len(CASE["generated_ids"])
        tokens = InferenceClient(stack.url, api_key="key").text_generation(
            CASE["prompt"], max_new_tokens=count, stream=True, details=True
        )
        assert [each.token.id for each in tokens] == CASE["generated_ids"]
        client = OpenAI(base_url=f"{stack.url}/v1", api_key="key")
        answer = client.completions.create(model="tgi", prompt=CASE["prompt"], max_tokens=count, temperature=0)
        assert answer.choices[0].text == CASE["text"]
        assert "ERROR" not in server.log

        docker("stop", "-t", "0", stack["hub"].id)  # the volume has the model now
        docker("restart", server.id)
        assert_answers(stack.wait_until_healthy(), KEY)


def test_replicas_lose_no_request_while_one_is_stopped_or_killed(shipped, traefik_image):
    with shipped("replicas", proxy={"image": traefik_image}) as stack, ThreadPoolExecutor() as pool:
        first, second, _ = (stack.up()[name].wait_until_healthy() for name in ("replica-1", "replica-2", "proxy"))
        stack.wait_until_healthy()
        done, answered = threading.Event(), []

        def ask_on():
            while not done.wait(0.05):
                answered.append(assert_answers(stack))

        def wait_for_answers():
            wanted = len(answered) + 20
            wait_for(lambda: len(answered) > wanted or any(client.done() for client in clients), "answers")

        def wait_until_it_serves(replica):
            before = replica.log.count("status=200")
            wait_for(lambda: replica.log.count("status=200") > before, "a share of the requests")

        clients = [pool.submit(ask_on) for _ in range(4)]
        try:
            wait_until_it_serves(first)
            wait_until_it_serves(second)
            docker("stop", first.id)
            wait_for_answers()
            docker("start", first.id)
            wait_until_it_serves(first)
            docker("kill", second.id)
            wait_for_answers()
        finally:
            done.set()
        for client in clients:
            client.result()


def test_prometheus_has_data_for_every_query_of_the_dashboard(shipped, prometheus_image):
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    missing = {target["expr"] for panel in panels for target in panel["targets"]}
    assert len(missing) > 10
    # Guesses at a random model's tokens do not pay, so left to adapt, it may stop drafting before the first scrape.
    drafting = {"SPECULATE": "2", "ADAPTIVE_SPECULATION": "false"}
    changes = {"server": {"environment": drafting}, "prometheus": {"image": prometheus_image}}
    with shipped("monitoring", **changes) as stack:
        prometheus = stack.up("server", "prometheus").wait_until_healthy()["prometheus"].wait_until_healthy()

        def has_data(query):
            answer = prometheus.exec(
                "wget", "-qO-", f"http://127.0.0.1:9090/api/v1/query?{urlencode({'query': query})}"
            )
            series = json.loads(answer)["data"]["result"]
            return series and all(math.isfinite(float(each["value"][1])) for each in series)

        deadline = time.monotonic() + 120
        while missing and time.monotonic() < deadline:
            for inputs, status in ((CASE["prompt"] * 4, 200), ("", 422)):
                body = {"inputs": inputs, "parameters": {"max_new_tokens": 200}}
                assert stack.http.post("/generate", json=body).status_code == status
            missing = {query for query in missing if not has_data(query)}
        assert not missing


@pytest.mark.parametrize("router", programs("TGI_ROUTER"))
def test_tgis_router_in_one_container_over_our_shards_in_another(shipped, cpu_image, new_tag, router):
    python = "RUN apt-get update && apt-get install -y --no-install-recommends libpython3.11"  # which it embeds
    packages = "ENV PYTHONPATH=/opt/lightshard/lib/python3.11/site-packages"
    image = images.build_stand_in(new_tag("tgi"), cpu_image, router, "text-generation-router", python, packages)
    with shipped("tgi-router", router={"image": image}) as stack:
        stack.up()["router"].wait_until_healthy()
        assert "kernels" not in stack.http.get("/info").json()  # which the built-in router adds
        with ThreadPoolExecutor() as pool:
            list(pool.map(assert_answers, [stack] * 8))
