"""Matmuls with our own block formats, and with columns that are padded or out of order."""

import pytest
import torch

from benchmarks.gpu.synthetic import random_weight, shuffled
from tests.backends.ops.cpu.inputs import REFERENCE, assert_close, block_weight, gaps_are_intact, integers, spaced
from tests.backends.ops.cpu.test_matmul import as_seen_by_blocks, gated, linear
from tgi_backends.checkpoints.sources.stored import GROUP_FORMATS
from tgi_backends.ops.interface import WeightRows
from tgi_backends.ops.reference import as_floats

each_format = pytest.mark.parametrize("name", GROUP_FORMATS)


def as_multiplied(weight):
    """Integer dot products round the values of NF4 and FP4 to whole steps of their block's scale."""
    steps = {"NF4_G64": 127, "FP4_G64": 120}.get(weight.block_format)
    if not steps:
        return weight
    step = weight.read(0, weight.rows).view(torch.float32).unflatten(1, (-1, 9))[..., :1] / steps
    values = ((as_floats(weight).read(0, weight.rows).unflatten(1, (-1, 64)) / step).round() * step).flatten(1)
    return WeightRows(weight.rows, weight.columns, lambda start, stop: values[start:stop])


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_matmuls(make_ops, dtype, name):
    ops, x, bias = make_ops(dtype), spaced(35, 384), torch.randn(2 * 37)
    pair = [random_weight(37, 384, name), random_weight(37, 384, name)]
    seen = x if name.startswith("FP8") else as_seen_by_blocks(ops, x)
    whole = linear(ops, x, pair, bias)
    held = pair if dtype == torch.float32 else [as_multiplied(weight) for weight in pair]
    assert_close(whole, linear(REFERENCE, seen, held, bias))
    assert_close(gated(ops, x[:3], *pair, bias), gated(REFERENCE, seen[:3], *held, bias))
    for count in (1, 2, 4, 11):
        assert torch.equal(linear(ops, x[-count:], pair, bias), whole[-count:])


@each_format
def test_embed_gives_back_every_weight(make_ops, name):
    weight, ids, results = shuffled(random_weight(70, 384, name), 301), integers(range(98, 172)), []
    for ops in make_ops(torch.float16), REFERENCE:
        results.append(spaced(len(ids), 301))
        ops.embed(ids, ops.pack([weight]), 100, results[-1])
    assert torch.equal(*results)
    assert gaps_are_intact(results[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 2e-2)], ids=str)
def test_parts_that_each_have_their_own_order(make_ops, dtype, tolerance):
    ops, x = make_ops(dtype), spaced(40, 101)
    blocks = [random_weight(19, 128, "INT4_G32"), random_weight(19, 160, "INT4_G32"), block_weight(19, 256, "Q4_K")]
    parts = [shuffled(weight, 101) for weight in (*blocks, random_weight(19, 128, "FP8_G128"))]
    expected, logits = linear(REFERENCE, x, parts), spaced(40, 4 * 19)
    assert_close(linear(ops, x, parts), expected, tolerance)
    assert_close(gated(ops, x, *parts[:2]), gated(REFERENCE, x, *parts[:2]), tolerance)
    ops.logits(x, ops.pack(parts), logits)
    assert_close(logits, expected, 1e-4)
