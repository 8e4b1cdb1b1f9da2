import pytest
import torch

from tests.backends.ops.cpu.inputs import REFERENCE, assert_close, block_weight, float_weight, gaps_are_intact, spaced
from tests.backends.ops.routings import CLAMP, each_routing, random_biases, random_logits, routing_named
from tgi_backends.ops.interface import Routing


def random_experts(count, hidden, inner, formats=None):
    """`formats` are those of the gate and of the up."""

    def every(outputs, inputs, role):
        make = (lambda *shape: block_weight(*shape, formats[role])) if formats else float_weight
        return [make(outputs, inputs) for _ in range(count)]

    return every(inner, hidden, 0), every(inner, hidden, 1), every(hidden, inner, 0)


def mix(ops, x, logits, experts, routing):
    out = spaced(*x.shape)
    ops.mix_experts(x, logits, experts, routing, out)
    return out


def check(ops, x, logits, weights, routing, tolerance=2e-5):
    out, expected = (mix(each, x, logits, each.pack_experts(*weights), routing) for each in (ops, REFERENCE))
    assert_close(out, expected, tolerance)
    assert gaps_are_intact(out)


@pytest.mark.parametrize(
    ("rows", "top_k", "normalise", "biased", "clamp"),
    [(1, 2, False, False, None), (29, 3, True, True, None), (4, 5, False, False, CLAMP), (29, 2, True, True, CLAMP)],
)
@pytest.mark.parametrize(
    ("dtype", "formats", "tolerance"),
    [(torch.float32, None, 2e-5), (torch.float32, ("Q4_0", "Q5_1"), 2e-5), (torch.float16, ("Q8_0", "Q8_0"), 3e-2)],
)
def test_mix_experts(make_ops, rows, top_k, normalise, biased, clamp, dtype, formats, tolerance):
    hidden, inner = (64, 96) if formats else (37, 21)
    weights = *random_experts(5, hidden, inner, formats), random_biases(5, hidden, inner) if biased else None, clamp
    routing = Routing(top_k, normalise=normalise)
    check(make_ops(dtype), spaced(rows, hidden), spaced(rows, 5), weights, routing, tolerance)


@each_routing
def test_routing_beside_rows_of_garbage(make_ops, name):
    ops, (count, routing) = make_ops(torch.float32), routing_named(name)
    weights = *random_experts(count, 9, 5), random_biases(count, 9, 5)
    x, logits = spaced(24, 9), random_logits(24, count)
    expected = mix(REFERENCE, x[:19], logits[:19], REFERENCE.pack_experts(*weights), routing)
    logits[19:23], logits[23, 3] = torch.tensor([torch.inf, -torch.inf, 3e38, torch.nan])[:, None], torch.nan
    out = mix(ops, x, logits, ops.pack_experts(*weights), routing)
    assert_close(out[:19], expected)
    assert out[22:].isnan().all()


@pytest.mark.parametrize("clamp", [None, CLAMP])
def test_a_rank_with_no_columns_still_adds_the_bias(make_ops, clamp):
    biases, logits, ops = random_biases(3, 9, 0), spaced(4, 3), make_ops(torch.float32)
    out = mix(ops, spaced(4, 9), logits, ops.pack_experts(*random_experts(3, 9, 0), biases, clamp), Routing(3))
    assert_close(out, logits.softmax(1) @ biases.down)


def test_the_clamp_keeps_a_nan(make_ops):
    ops, x = make_ops(torch.float32), torch.randn(3, 9).index_fill(0, torch.tensor([1]), torch.nan)
    out = mix(ops, x, spaced(3, 2), ops.pack_experts(*random_experts(2, 9, 5), None, CLAMP), Routing(1))
    assert out.isnan().sum(1).tolist() == [0, 9, 0]
