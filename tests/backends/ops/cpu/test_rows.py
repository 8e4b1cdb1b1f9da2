import pytest
import torch

from tests.backends.ops.cpu.inputs import REFERENCE, assert_close, gaps_are_intact, integers, spaced

each_shape = pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (200, 130)])


@each_shape
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_norm(make_ops, rows, width, with_delta):
    residual, out, weight = spaced(rows, width), spaced(rows, width), torch.randn(width)
    delta = spaced(rows, width) if with_delta else None
    expected_residual, expected = residual.clone(), torch.empty(rows, width)
    REFERENCE.add_norm(expected_residual, delta, weight, 0.1, expected)
    make_ops(torch.float32).add_norm(residual, delta, weight, 0.1, out)
    assert torch.equal(residual, expected_residual)
    assert_close(out, expected)
    assert gaps_are_intact(residual) and gaps_are_intact(out)


@each_shape
def test_add_gated(make_ops, rows, width):
    x, logits, out = spaced(rows, width), spaced(rows, 1), spaced(rows, width)
    expected = out.clone()
    REFERENCE.add_gated(x, logits, expected)
    make_ops(torch.float32).add_gated(x, logits, out)
    assert_close(out, expected)
    assert gaps_are_intact(out)


def test_take_rows(make_ops):
    x, rows, out = spaced(9, 21), integers([8, 0, 0, 3]), spaced(4, 21)
    make_ops(torch.float32).take_rows(x, rows, out)
    assert torch.equal(out, x[rows])
