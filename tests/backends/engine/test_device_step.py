"""On fake CUDA tensors: a step never waits for the GPU, mixes it with the host, allocates, or launches much."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.backends.checkpoints.folders import copy_fixture
from tests.support.engines import request
from tests.support.fake_gpu import MEMORY, fake_gpu
from tests.support.fixtures import FIXTURES
from tests.support.tiny_models import make_model
from tgi_backends.engine.admission import sequence_for_request
from tgi_backends.engine.generation import Generation
from tgi_backends.engine.logits_processors import watermark
from tgi_backends.engine.loop import StepLoop
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.models import LoadError, TpPartModel
from tgi_backends.ops.triton import TritonOps
from tgi_backends.text.tokenizer import load_tokenizer


@pytest.fixture
def gpu(monkeypatch):
    def give_up(_, error):
        raise error

    monkeypatch.setattr(StepLoop, "_recover", give_up)
    monkeypatch.setattr(watermark, "_green_list", lambda _, size, __: np.ones(-(-size // 32), np.int32))
    with fake_gpu() as log:
        yield log


class Server:
    def __init__(self, name, frees_windows=False, **kvargs):
        defaults = {"max_seq_length": None, "max_step_tokens": 8, "cuda_graphs": [4], "max_total_token_num": 500}
        self.model = TpPartModel({"weight_dir": FIXTURES / name, **defaults, **kvargs}, frees_windows=frees_windows)
        self.tokenizer, self.mailbox = load_tokenizer(FIXTURES / name), Mailbox()
        self.loop = StepLoop(self.model, self.tokenizer.eos_ids, self.mailbox)

    def add(self, one):
        self.mailbox.open(one.id)
        self.loop.add(Generation(one, sequence_for_request(self.model, one), self.tokenizer))

    def count_tokens(self, *requests):
        for one in requests:
            self.add(one)
        while self.loop.step():
            pass
        return [len(output.tokens) for output in self.mailbox.take([one.id for one in requests], 0, None).values()]


def requests_of_every_kind(prompt):
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.1}
    return [
        request(prompt[:5], 3, prompt_logprobs=True, top_n_tokens=2),
        request(prompt, 2, temperature=0.7, top_p=0.9, logit_bias={3: 1.0}, **penalties),
        request(prompt, 1, watermark=True, min_new_tokens=1),
    ]


def test_a_step_is_one_replay_or_two_with_a_prompt_and_copies_only_what_it_uses(gpu):
    server = Server("llama3-tied", max_step_tokens=20)
    server.add(request([1, 2, 3], 20, temperature=0.7))
    server.loop.step()

    gpu.clear()
    server.add(request(range(10, 20), 20))
    server.loop.step()
    assert (gpu.launches, gpu.allocations) == (["replay", "replay"], [])

    gpu.clear()
    server.loop.step()
    assert (gpu.launches, gpu.allocations) == (["replay"], [])
    # A bucket of 4 rows: 9 columns with one word more, and 9 words a row to sample with. Back come two tokens.
    assert (gpu.uploads, gpu.downloads) == ([4 * (9 * 4 + 4), 4 * 9 * 4], [4 * 2, 4 * 2])


@pytest.mark.parametrize(("name", "kvargs"), [("baichuan-13b", {}), ("qwen2-moe", {"speculate": 2})])
def test_no_kind_of_request_allocates_or_is_captured_late(gpu, name, kvargs):
    server = Server(name, **kvargs)
    events = gpu.events[:]
    assert events == ["tune", *["capture"] * 6]  # one for decoding, one body, and heads for 1, 2, 4 and 8 outputs
    gpu.clear()
    assert server.count_tokens(*requests_of_every_kind([5, 6, 7] * 4)) == [3, 2, 1]
    assert (gpu.allocations, gpu.events) == ([], events)


def test_beacons_keep_to_the_device(gpu):
    server = Server("beacon-llama")
    window = server.model.config.beacon.window
    gpu.clear()
    assert server.count_tokens(request([5] * (window + 2), 2)) == [2]
    assert "_rope_store" in gpu.launches


@pytest.fixture
def windowed(tmp_path):
    make_model(tmp_path, "gemma2", sliding_window=4)
    return tmp_path


def test_window_slots_cost_no_allocation_and_no_launch(windowed, gpu):
    server = Server(windowed, frees_windows=True, max_req_num=2)
    assert 0 < server.model.limits.window_slots < 30
    gpu.clear()
    assert server.count_tokens(request(range(30), 2), request(range(31), 2)) == [2, 2]
    assert (gpu.allocations, set(gpu.launches)) == ([], {"replay"})


@pytest.mark.parametrize("cause", ["the flag", "the kernels"])
def test_steps_run_without_graphs(gpu, monkeypatch, cause):
    monkeypatch.setattr(TritonOps, "captures_buckets", cause != "the kernels")
    server = Server("llama3-tied", cuda_graphs=[0] if cause == "the flag" else [4])
    gpu.clear()
    assert server.count_tokens(request([1, 2, 3], 2)) == [2]
    assert (gpu.allocations, gpu.events) == ([], ["tune"])


def test_a_step_of_several_whole_prompts_finds_its_scratch_memory_without_graphs(gpu):
    server = Server("qwen2-moe", cuda_graphs=[0], max_step_tokens=1024, max_seq_length=200, max_total_token_num=2000)
    gpu.clear()
    assert server.count_tokens(*(request([token] * 190, 1) for token in range(5))) == [1] * 5
    assert gpu.allocations == []


def test_the_cache_leaves_headroom_even_if_given_all_memory(gpu):
    for kvargs, least_free in [({}, (1 << 30) + MEMORY // 20), ({"mem_fraction": 1.0}, 1 << 30)]:
        model = Server("llama3-tied", max_total_token_num=None, max_step_tokens=1, cuda_graphs=[0], **kvargs).model
        free = MEMORY - sum(cache.data.nbytes for cache in model.runner.caches)
        assert least_free <= free < least_free + (64 << 20)


@pytest.mark.parametrize(
    ("error", "advice"),
    [(RuntimeError("ptxas\nno registers"), "no registers. `--kernels reference`"), (torch.OutOfMemoryError(), "Lower")],
)
def test_a_failure_at_warm_up_names_a_remedy(gpu, monkeypatch, error, advice):
    monkeypatch.setattr(TritonOps, "gated_linear", Mock(side_effect=error))
    with pytest.raises(LoadError, match=advice):
        Server("llama3-tied")


def test_an_allocation_is_seen(gpu):
    x = torch.empty(4, device="cuda:0")
    gpu.clear()
    x[1:].add_(1).exp()
    assert gpu.allocations == ["aten.exp.default"]


@pytest.mark.parametrize(
    "mistake",
    [lambda out: out.mul_(float(out.sum())), lambda out: out.mul_(torch.ones(out.shape))],
    ids=["read", "mix"],
)
def test_either_mistake_is_caught(gpu, monkeypatch, mistake):
    monkeypatch.setattr(TritonOps, "gated_linear", lambda _, x, matrix, out: mistake(out))
    with pytest.raises(LoadError, match=r"same device|Device Propagation|local_scalar_dense"):
        Server("llama3-tied")


def test_ten_million_positions_are_cut_to_what_leaves_a_gpu_room_for_its_cache(gpu, tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path, max_position_embeddings=10 << 20)  # as Llama 4 Scout has
    model = Server(folder, max_total_token_num=None, cuda_graphs=[1], max_step_tokens=2).model
    limits, runner = model.limits, model.runner
    assert 100_000 < limits.max_seq_length < limits.slots
    assert f"limited to {limits.max_seq_length} tokens" in limits.notes[0]
    assert runner.slot_table.nbytes + sum(cache.data.nbytes for cache in runner.caches) < MEMORY
