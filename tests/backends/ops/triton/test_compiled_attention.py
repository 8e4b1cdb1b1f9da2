"""What attention compiles to for real GPUs. Each case has a process of its own, as this one may be interpreting."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tgi_backends.ops.interface import Heads, Scores

LLAMA = Heads(query=32, kv=8, size=128, group=4)
# A first step like warm-up's, then others whose sizes are odd, even and 1, to which Triton would like to specialise.
STEPS = [[(1, 5), (600, 600)], [(1, 1)], [(1, 15)] * 16, [(3, 9)] * 17, [(40, 47)], [(512, 1023)] * 16]


def compile_attention(capability, kv_format, candidate):
    """The kernels' GPU IR and PTX, and how many had been compiled after each step."""
    from benchmarks.gpu.absent_gpu import AbsentGpu
    from benchmarks.gpu.synthetic import scattered_step
    from tgi_backends.ops.triton import TritonOps
    from tgi_backends.ops.triton.attention_kernel import paged_attention

    gpu = AbsentGpu(capability)
    gpu.activate()
    ops = TritonOps(torch.device("meta"), torch.bfloat16)
    ops.tuner.choose = lambda shape, candidates, *_: candidates[candidate]
    cache, counts = ops.allocate_cache(100, LLAMA, kv_format), []
    for sequences in STEPS if candidate == 0 else STEPS[:1]:
        step = scattered_step(sequences, ops.device)
        qkv, out = (torch.empty(len(step.slots), n * 128, dtype=ops.dtype, device=ops.device) for n in (48, 32))
        ops.attend(qkv, step, cache, LLAMA, Scores(128**-0.5), out)
        counts.append(len(gpu.compiled))
    kernels = paged_attention.device_caches[capability][0].values()
    return [(kernel.asm["ttgir"], kernel.asm["ptx"]) for kernel in kernels], counts


def loops_with_matmuls(ir):
    loops = re.findall(r"^( +)[^\n]*scf\.for [^\n]*\n(.*?)^\1\}", ir, re.MULTILINE | re.DOTALL)
    return [body for _, body in loops if re.search(r"tt\.dot|warp_group_dot", body)]


@pytest.mark.parametrize(
    ("capability", "kv_format", "candidate"),
    [
        (90, None, 0),
        pytest.param(80, None, 0, marks=pytest.mark.slow),
        pytest.param(90, "int8", -1, marks=pytest.mark.slow),
    ],
)
def test_keys_and_values_are_copied_ahead_and_no_later_shape_compiles(monkeypatch, capability, kv_format, candidate):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        kernels, counts = pool.submit(compile_attention, capability, kv_format, candidate).result()

    assert set(counts) == {2}
    assert [len(loops_with_matmuls(ir)) for ir, _ in kernels] == [1, 2]
    for ir, ptx in kernels:
        assert "cp.async.cg.shared.global" in ptx
        for loop in loops_with_matmuls(ir):
            assert len(re.findall(r"async_copy_global_to_local .*tensor<\d+x128x!tt\.ptr", loop)) == 2
            assert "tt.load" not in loop
            # The loop waits for one block's copies while those of the next block's keys and values go on.
            assert all(int(pending) >= 2 for pending in re.findall(r"async_wait .*num = (\d+)", loop))


@pytest.mark.slow
@pytest.mark.parametrize(("window", "sides"), [(None, [-1, 0]), (100, [99, 0])])
def test_torch_takes_the_flash_call_on_cuda_tensors(monkeypatch, window, sides):
    from torch._subclasses import FakeTensorMode
    from torch.nn.attention import SDPBackend, varlen

    from tgi_backends.ops.triton.flash_prompts import attend_staged, flash_serves, take_staging
    from tgi_backends.ops.triton.launch import Gpu
    from tgi_backends.ops.triton.workspace import Workspace

    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("this torch cannot write flash attention's result in place")
    calls, scores = [], Scores(0.3, window=window)

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "varlen_attn_out" in str(function):
                calls.append(args)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(varlen, "_cudnn_version_and_major_capability", lambda _: (92800, 9))
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: True)
    with FakeTensorMode(), torch.inference_mode(), Recording():
        qkv, out = (torch.empty(600, n * 128, dtype=torch.bfloat16, device="cuda:0") for n in (48, 32))
        assert flash_serves(qkv, out, LLAMA, scores, Gpu(132, 227 << 10))
        attend_staged(qkv, take_staging(Workspace(qkv.device), LLAMA, qkv.dtype), LLAMA, scores, out)

    [(result, query, key, value, row_starts, key_starts, *options)] = calls
    assert options[-1] == SDPBackend.FLASH_ATTENTION.value, "cuDNN would align the mask to a prompt's first entry"
    assert sides in options and scores.scale in options
    assert result.shape == query.shape == (600, 32, 128) and key.shape[1:] == value.shape[1:] == (8, 128)
    assert all(x.is_cuda and x.stride(-1) == 1 for x in (result, query, key, value, row_starts, key_starts))
    assert row_starts.dtype == key_starts.dtype == torch.int32
