import pytest
import torch

from benchmarks.gpu.synthetic import dequantised, random_weight
from tests.backends.ops.routings import CLAMP, each_routing, random_biases, random_logits, routing_named
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened
from tgi_backends.ops.interface import Routing
from tgi_backends.ops.reference_routing import route as reference_route

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter


def random_experts(count, block_format):
    shapes = [(32, 96), (32, 96), (96, 32)]
    return [[random_weight(*shape, block_format) for _ in range(count)] for shape in shapes]


def check(ops, reference, x, logits, weights, routing, *options):
    out = blank(ops, *x.shape)
    expected = widened(out)
    experts = reference.pack_experts(*([dequantised(weight) for weight in each] for each in weights), *options)
    reference.mix_experts(x.float(), logits, experts, routing, expected)
    ops.mix_experts(x, logits, ops.pack_experts(*weights, *options), routing, out)
    assert_matches(out, expected)


@pytest.mark.parametrize("rows", [1, 40, 150])
@pytest.mark.parametrize(("block_format", "top_k", "normalise"), [(None, 2, False), ("Q4_1", 3, True)])
def test_mix_experts(ops, reference, block_format, top_k, normalise, rows):
    weights, x = random_experts(6, block_format), activations(ops, rows, 96)
    # One expert takes every row, which fills more than a tile, and one takes none.
    logits = torch.randn(rows, 7, device=ops.device)[:, :6]
    logits[:, 1], logits[:, 3] = logits.amax(1) + 0.5, -20
    check(ops, reference, x, logits, weights, Routing(top_k, normalise=normalise))


@pytest.mark.parametrize(
    ("block_format", "clamp", "scales_inputs"), [(None, CLAMP, False), ("Q8_0", CLAMP, True), (None, None, True)]
)
def test_biases_the_clamp_and_scaled_inputs(ops, reference, block_format, clamp, scales_inputs):
    logits, biases = torch.randn(5, 3, device=ops.device), random_biases(3, 96, 32, ops.device)
    routing = Routing(2, "sigmoid", scales_inputs=scales_inputs)
    check(ops, reference, activations(ops, 5, 96), logits, random_experts(3, block_format), routing, biases, clamp)


@each_routing
def test_routing_beside_rows_of_garbage(device, name):
    from tgi_backends.ops.triton.routing import route

    count, routing = routing_named(name, device)
    logits, shares = random_logits(40, count, device), torch.zeros(40, routing.top_k, device=device)
    weights, picked = reference_route(logits[:35], routing)
    logits[35:39] = torch.tensor([torch.inf, -torch.inf, 3e38, torch.nan], device=device)[:, None]
    logits[39, 3] = torch.nan
    loads, queues = (torch.full(shape, -1, dtype=torch.int32, device=device) for shape in [(count,), (count, 40)])

    route(logits, routing, loads, queues, shares)

    is_queued = torch.arange(40, device=device) < loads[:, None]
    pairs, places = queues[is_queued].sort()
    assert pairs.tolist() == list(range(shares.numel()))
    experts = is_queued.nonzero()[places, 0].view_as(shares)
    assert torch.equal(experts[:35], picked)
    assert all(len(set(row)) == routing.top_k for row in experts.tolist())
    torch.testing.assert_close(shares[:35], weights, rtol=2e-5, atol=0)
    assert shares[38:].isnan().any(1).all()


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -torch.inf, 6e4])
def test_a_row_of_garbage_harms_no_other(ops, reference, garbage):
    weights = random_experts(6, None)
    x, logits = activations(ops, 4, 96), torch.randn(4, 7, device=ops.device)[:, :6]
    out, expected = blank(ops, 4, 96), torch.empty(3, 96, device=ops.device)
    reference.mix_experts(x[1:].float(), logits[1:], reference.pack_experts(*weights), Routing(2), expected)
    x[0], logits[0] = garbage, garbage
    ops.mix_experts(x, logits, ops.pack_experts(*weights), Routing(2), out)
    assert_matches(out[1:].clone(), expected)
    assert ops.workspace.take("expert loads", torch.int32, 6).sum() == 4 * 2
