"""Which of an adapter's versions the router keeps in the shard, and for how long."""

import asyncio
from types import SimpleNamespace

import pytest

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.adapters import LoadAdapterRequest, load_lora_adapter
from tgi_router.backend.adapters import Adapters
from tgi_router.backend.jobs import Job
from tgi_router.backend.shard import Model
from tgi_router.http.errors import BodyError, GenerationFailed, InvalidInput


class Shard:
    def __init__(self):
        self.paths = {}  # by key

    async def LoadAdapter(self, request):
        self.paths[request.key] = request.path
        return pb.LoadAdapterResponse(path=request.path, digest="1")

    async def UnloadAdapter(self, request):
        del self.paths[request.key]

    async def NameAdapters(self, request):
        self.kept = request
        self.names = [one.name for one in request.adapters]


def test_a_job_keeps_its_version_through_a_replacement_a_restart_and_an_unload():
    async def scenario():
        shard, outages = Shard(), SimpleNamespace(repeat=lambda call: call())
        model = Model(pb.InfoResponse(loads_adapters=True, adapter_ids=["first"]), pb.WarmupResponse())
        adapters = Adapters(shard, outages, model)
        old, new, late = (Job([pb.Request(adapter_id=name) for name in ("", "first", "a")]) for _ in range(3))
        for job, path in ((old, "old"), (new, "new")):
            await adapters.load("a", path, replaces=True)
            adapters.pin(job)
        assert shard.names == model.adapter_ids == ["first", "a"]
        shard.paths.clear()
        await outages.restore()
        await adapters.unload("a")
        assert [shard.paths[job.sequences[2].request.adapter_key] for job in (old, new)] == ["old", "new"]
        assert not any(sequence.request.adapter_key for sequence in old.sequences[:2])
        with pytest.raises(InvalidInput, match="unloaded"):
            adapters.pin(late)
        for job, left in ((old, ["new"]), (new, [])):
            adapters.release(job)
            await asyncio.sleep(0)
            assert list(shard.paths.values()) == left
        assert shard.names == ["first"]

    asyncio.run(scenario())


def test_a_lost_adapter_still_fails_under_the_next_router():
    async def refuse(request):
        return pb.LoadAdapterResponse(problem="Its files have gone.")

    async def scenario():
        shard, outages = Shard(), SimpleNamespace(repeat=lambda call: call())
        first = Adapters(shard, outages, Model(pb.InfoResponse(loads_adapters=True), pb.WarmupResponse()))
        await first.load("a", "old", replaces=False)
        shard.LoadAdapter = refuse
        await outages.restore()
        model = Model(pb.InfoResponse(loads_adapters=True, adapter_names=shard.kept), pb.WarmupResponse())
        second = Adapters(shard, outages, model)
        assert model.adapter_ids == ["a"]  # or the base model would answer a chat with this `model`
        assert second.names == []
        with pytest.raises(GenerationFailed, match="files have gone"):
            second.pin(Job([pb.Request(adapter_id="a")]))

    asyncio.run(scenario())


def test_the_routes_are_off_without_the_flag():
    service = SimpleNamespace(model=Model(pb.InfoResponse(), pb.WarmupResponse()))
    with pytest.raises(BodyError, match="--lora-adapter-dir") as refusal:
        load_lora_adapter(service, LoadAdapterRequest(lora_name="a", lora_path="a"))
    assert refusal.value.status == 404
