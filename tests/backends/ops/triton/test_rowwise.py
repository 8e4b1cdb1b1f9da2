import pytest
import torch

from benchmarks.gpu.synthetic import integers
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened


@pytest.mark.parametrize("with_delta", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (37, 200), (5, 5120)])
def test_add_norm(ops, reference, rows, width, with_delta):
    residual, out = activations(ops, rows, width), blank(ops, rows, width)
    delta = activations(ops, rows, width) if with_delta else None
    weight = torch.randn(width, device=ops.device)
    expected_residual, expected = widened(residual), widened(out)
    reference.add_norm(expected_residual, delta, weight, 0.1, expected)

    ops.add_norm(residual, delta, weight, 0.1, out)

    assert_matches(residual, expected_residual)
    assert_matches(out, expected)


def test_add_norm_squares_large_activations_without_overflow(ops):
    residual = torch.full((2, 64), 30000.0, dtype=ops.dtype, device=ops.device)
    out = blank(ops, 2, 64)
    ops.add_norm(residual, None, torch.ones(64, device=ops.device), 1e-5, out)
    assert_matches(out, torch.ones(2, 64, device=ops.device))


def test_take_rows(ops):
    x, out = activations(ops, 9, 1100), blank(ops, 3, 1100)
    ops.take_rows(x, integers([0, 4, 8], ops.device), out)
    assert_matches(out, x[::4].float())


def test_take_no_rows(ops):
    out = blank(ops, 0, 1100)
    ops.take_rows(activations(ops, 9, 1100), integers([], ops.device), out)
    assert out._base.isnan().all()


def test_add_gated(ops, reference):
    x, out = activations(ops, 19, 1100), activations(ops, 19, 1100)
    gate_logits = torch.randn(19, 5, device=ops.device)[:, 4:]
    expected = widened(out)
    reference.add_gated(x.float(), gate_logits, expected)
    ops.add_gated(x, gate_logits, out)
    assert_matches(out, expected)
