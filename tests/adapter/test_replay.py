"""Conversations recorded from TGI's routers by `tests.routers.record`, sent again byte for byte."""

import base64
import json
from pathlib import Path

import grpc
import pytest

from tests.adapter.client import Router
from tests.launcher.running import LLAMA, wait_for
from tests.support.fixtures import cases

RECORDINGS = Path(__file__).parent / "recordings"
EXPECTED = {case["prompt"]: case for case in cases(LLAMA)}


@pytest.mark.parametrize("release", ["v0.9.4", "v2.0.4", "v3.3.7"])
def test_replay(shard, release):
    calls = [json.loads(line) for line in (RECORDINGS / f"{release}.jsonl").read_text().splitlines()]
    router = Router(shard.socket, int(calls[0]["method"].removeprefix("/generate.v")[0]))
    channel = grpc.insecure_channel(f"unix://{shard.socket}")
    prompts = {}
    for call in calls:
        name, sent = call["method"].rpartition("/")[2], base64.b64decode(call["request"])
        answer = getattr(router.pb, f"{name}Response").FromString(channel.unary_unary(call["method"])(sent, timeout=60))
        if name == "Prefill":
            prompts |= {each.id: each.inputs for each in router.pb.PrefillRequest.FromString(sent).batch.requests}
        router.receive(answer)
        # The engine keeps its own pace, so a request that ended in this call may now need more of them.
        while not all(map(router.finish, call["finished"])):
            assert answer.HasField("batch")
            answer = router.call("Decode", batches=[answer.batch])

    answered = {number: EXPECTED[prompt] for number, prompt in prompts.items() if prompt in EXPECTED}
    assert len(answered) >= 4
    for number, case in answered.items():
        assert (router.ids(number), router.finish(number).text) == (case["generated_ids"], case["text"])
    assert any(call["method"].endswith("FilterBatch") for call in calls)
    wait_for(lambda: Router(shard.socket, 3).call("Stats").slots_in_use == 0, "the slots of clients that left")
