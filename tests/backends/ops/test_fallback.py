"""A model whose kernel fails its check still gives transformers' tokens."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import gguf
import pytest
import torch

from tests.backends.ops.cpu.inputs import FACTOR_BYTES, block_weight
from tests.support.engines import generate, ids, request, running_engine
from tests.support.fixtures import FIXTURES, cases
from tests.support.server import free_port
from tgi_backends.engine.rank import load_rank
from tgi_backends.ops import compact
from tgi_backends.ops.compact import CompactOps
from tgi_backends.ops.cpu import CpuOps, available_levels
from tgi_backends.ops.fallback import Checked, FallbackOps
from tgi_backends.ops.interface import SamplingTensors


def breaking(patch, op, levels=None):
    right = getattr(CpuOps, op)
    patch.setattr(CpuOps, op, lambda ops, *rest: right(ops, *rest) if levels and ops.level not in levels else None)


def assert_answers(engine, model):
    case = cases(model)[0]
    assert ids(generate(engine, request(case["input_ids"], 6))[0]) == case["generated_ids"][:6]


@pytest.mark.parametrize(
    ("model", "op", "name"),
    [
        ("baichuan-13b", "attend", "attend"),
        ("llama3-tied", "rope_store", "rope_store"),
        ("llama3-tied", "sample", "sample"),
        ("gguf-llama3-tied", "embed", "embed (Q8_0)"),
        ("gguf-llama3-tied", "gated_linear", "gated_linear (Q8_0)"),
        ("qwen2-moe", "mix_experts", "mix_experts (floats)"),
    ],
)
def test_the_reference_stands_in_inside_a_replay(monkeypatch, model, op, name):
    breaking(monkeypatch, op)
    with running_engine(model) as engine:
        assert engine.info.kernels.startswith(f"cpu ({available_levels()[0]},")
        assert engine.info.kernel_fallbacks == ((name, "reference"),)
        assert_answers(engine, model)


def test_the_next_instruction_set_is_preferred_to_the_reference(monkeypatch):
    best, second, *_ = available_levels()
    breaking(monkeypatch, "gated_linear", [best])
    with running_engine("llama3-tied") as engine:
        ((name, replacement),) = engine.info.kernel_fallbacks
        assert (name, best in engine.info.kernels, second in replacement) == ("gated_linear (floats)", True, True)
        assert_answers(engine, "llama3-tied")


@pytest.mark.parametrize("name", FACTOR_BYTES)
def test_quantised_weights_keep_their_size_and_are_widened_by_slices(monkeypatch, name):
    monkeypatch.setattr(compact, "_WEIGHTS_PER_SLICE", 3 * 512)
    weight, x = block_weight(8, 512, name), torch.randn(2, 512)
    raw, matrix = weight.read(0, 8), CompactOps(torch.device("cpu"), torch.float32).pack([weight])
    assert [part.data.nbytes for part in matrix.parts] == [raw.nbytes]
    expected = torch.from_numpy(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[name]))
    torch.testing.assert_close(matrix.multiply(x), x @ expected.T)


@pytest.mark.parametrize(
    ("name", "captures"), [("attend", False), ("mix_experts (Q8_0)", False), ("linear (Q4_K)", True), ("sample", True)]
)
def test_no_graph_is_made_of_a_stand_in_that_reads_on_the_host(name, captures):
    """The meta device has no values, so the two that keep their graphs show here that they read none."""
    meta = torch.device("meta")
    fast, stand_in = CompactOps(meta, torch.float16), CompactOps(meta, torch.float16)
    fast.captures_buckets, fast.capture = True, lambda forward: "a graph"
    ops = FallbackOps([Checked(fast, {name}), Checked(stand_in)], ())
    assert (ops.captures_buckets, ops.capture(print) == "a graph") == (captures, captures)
    if captures:
        logits, words = torch.empty(2, 8, device=meta), torch.empty(2, 2, dtype=torch.int32, device=meta)
        ops.linear(logits.new_empty(2, 256).half(), ops.pack([block_weight(8, 256, "Q4_K")]), logits)
        ops.sample(logits, SamplingTensors(logits[:, :5], words, any_sampled=True), words[:, 0], logits[:, 0])


def serve_as(rank, port):
    if rank == 1:
        breaking(pytest.MonkeyPatch(), "attend")
    place = {"tp_rank": rank, "world_size": 2, "master_addr": "127.0.0.1", "master_port": port, "device": "cpu"}
    shard = load_rank({"weight_dir": FIXTURES / "baichuan-13b", "data_type": "float32", "max_seq_length": 200, **place})
    try:
        assert_answers(shard.engine, "baichuan-13b") if shard.engine else shard.follow()
    finally:
        shard.close()
    decoder = shard.model.runner.decoder
    return decoder.ops.fallbacks, decoder.group._peers is not None


@pytest.mark.slow
def test_both_ranks_fall_back_when_one_fails_and_still_share_memory():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(serve_as, (0, 1), [free_port()] * 2)) == [({"attend": "reference"}, True)] * 2
