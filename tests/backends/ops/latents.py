"""The checks of latent attention that every fast implementation of the ops must pass."""

import pytest
import torch

from benchmarks.gpu.synthetic import scattered_step
from tgi_backends.ops.interface import KV_DTYPES, Heads, KvCache, Scores
from tgi_backends.ops.reference import ReferenceOps, read_cache, write_cache

RAGGED, PUBLISHED = Heads(5, 1, 22, 5, rotary=6), Heads(3, 1, 512, 3, rotary=64)
each_latent = pytest.mark.parametrize(
    ("heads", "kv_format"), [(RAGGED, None), (PUBLISHED, None), *((RAGGED, name) for name in KV_DTYPES)], ids=str
)


def spaced(ops, rows, columns):
    """Random rows with NaNs between them."""
    buffer = torch.full((rows, columns + 16), torch.nan, dtype=ops.activation_dtype, device=ops.device)
    return buffer[:, :columns].copy_(torch.randn(rows, columns))


def assert_close(ops, actual, expected, tolerance=0.0):
    tolerance += {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[ops.dtype]
    assert ((actual.float() - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()


def check_store(ops, heads, kv_format, interleaved):
    """The rotary key is far larger than the latent, which must not cost the latent its precision."""
    qkv, angles = spaced(ops, 4, heads.qkv_width), torch.randn(4, heads.rotary // 2, device=ops.device)
    qkv[:, (heads.query + 1) * heads.size :] *= 50
    rotation, slots = torch.cat([angles.cos(), angles.sin()], 1), torch.tensor([5, 0, 3, 4], device=ops.device).int()
    cache, exact = ops.allocate_cache(6, heads, kv_format), KvCache.empty(6, heads, torch.float32, ops.device)
    expected = qkv.float().clone()
    ReferenceOps(ops.device, torch.float32).rope_store(expected, rotation, slots, exact, heads, None, interleaved)
    ops.rope_store(qkv, rotation, slots, cache, heads, None, interleaved)
    assert_close(ops, qkv, expected)
    rounding = {None: 0, "int8": 0.01, "fp8_e4m3fn": 2**-4, "fp8_e5m2": 2**-3}[kv_format]
    for part in (slice(heads.size), slice(heads.size, None)):
        assert_close(ops, read_cache(cache, slots)[..., part], exact.data[slots][..., part], rounding)


def check_attention(ops, heads, kv_format, sequences):
    step, used = scattered_step(sequences, ops.device), sum(length for _, length in sequences)
    cache = ops.allocate_cache(used + 1, heads, kv_format)
    cache.data.view(torch.uint8).fill_(0xFF)
    vectors = torch.randn(used, *heads.slot_shape, device=ops.device)
    vectors[..., heads.size :] *= 3
    write_cache(cache, torch.arange(used, device=ops.device), vectors)
    qkv, out = (spaced(ops, len(step.slots), width) for width in (heads.qkv_width, heads.query * heads.size))
    expected, scores = out.float().clone(), Scores(heads.size**-0.5)
    ReferenceOps(ops.device, torch.float32).attend(qkv.float(), step, cache, heads, scores, expected)
    ops.attend(qkv, step, cache, heads, scores, out)
    assert_close(ops, out, expected)


def check_linear_by_head(ops, tokens):
    weights = torch.randn(3, 37, 10).to(ops.dtype)
    x, out = spaced(ops, tokens, 3 * 10), spaced(ops, tokens, 3 * 37)
    ops.linear_by_head(x, ops.pack_by_head(weights), out)
    products = [part.float().cpu() @ weight.float().T for part, weight in zip(x.chunk(3, 1), weights, strict=True)]
    assert_close(ops, out.cpu(), torch.cat(products, 1))
    assert out._base[:, out.shape[1] :].isnan().all()
