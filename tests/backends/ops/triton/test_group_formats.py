"""Matmuls with our own block formats, and with columns that are padded or out of order."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.synthetic import dequantised, integers, random_weight, shuffled
from tests.backends.ops.routings import CLAMP, random_biases
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened
from tests.backends.ops.triton.test_matmul import check_linear
from tgi_backends.checkpoints.sources.stored import GROUP_FORMATS
from tgi_backends.ops.interface import Routing


def act_order(rows, columns, held, order=None):
    weight = shuffled(random_weight(rows, held, "INT4_G32"), columns)
    return weight if order is None else replace(weight, order=order)


@pytest.mark.parametrize("name", GROUP_FORMATS)
def test_linear(ops, reference, name):
    parts = [random_weight(rows, 384, name) for rows in (23, 7)]
    for rows in (1, 19) if ops.dtype == torch.float32 else (19,):
        check_linear(ops, reference, parts, rows, out_dtype=torch.float32)  # for which FP8 does not round x


@pytest.mark.parametrize("name", GROUP_FORMATS)
def test_weights_stay_quantised_and_keep_their_values(make_ops, name):
    ops, weight = make_ops(torch.float32), shuffled(random_weight(20, 384, name), 301)
    matrix, out = ops.pack([weight]), blank(ops, 20, 301)
    ops.embed(integers(range(20), ops.device), matrix, 0, out)
    torch.testing.assert_close(out.cpu(), dequantised(weight).read(0, 20), rtol=1e-6, atol=1e-7)
    planes = make_ops(torch.float16).pack([weight]).matmuls[0].factor.weight._replace(order=None)
    assert sum(plane.nbytes for plane in planes if torch.is_tensor(plane)) <= 1.06 * weight.read(0, 20).nbytes


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("alike", [True, False])
def test_matmuls_in_another_order(ops, reference, rows, alike):
    gate = act_order(30, 101, 128)
    up = act_order(30, 101, 128, gate.order) if alike else act_order(30, 101, 160)
    check_linear(ops, reference, [gate, up], rows)
    x, out, bias = activations(ops, rows, 101), blank(ops, rows, 30), torch.randn(60, device=ops.device)
    expected = widened(out)
    reference.gated_linear(x.float(), reference.pack_gated(gate, up, bias, "gelu_tanh"), expected)
    ops.gated_linear(x, ops.pack_gated(gate, up, bias, "gelu_tanh"), out)
    assert_matches(out, expected)


@pytest.mark.parametrize(("alike", "clamp"), [(True, None), (False, None), (False, CLAMP)])
def test_experts_that_each_have_their_own_order(ops, reference, alike, clamp):
    gates = [act_order(40, 70, 96) for _ in range(3)]
    ups = [act_order(40, 70, 96, gate.order if alike else None) for gate in gates]
    downs, routing = [act_order(70, 40, held) for held in (64, 128, 96)], Routing(2, normalise=True)
    weights = gates, ups, downs, clamp and random_biases(3, 70, 40, ops.device), clamp
    x, out, logits = activations(ops, 9, 70), blank(ops, 9, 70), torch.randn(9, 3, device=ops.device)
    expected = widened(out)
    reference.mix_experts(x.float(), logits, reference.pack_experts(*weights), routing, expected)
    ops.mix_experts(x, logits, ops.pack_experts(*weights), routing, out)
    assert_matches(out, expected)
