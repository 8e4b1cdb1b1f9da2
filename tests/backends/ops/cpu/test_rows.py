import pytest
import torch

from tests.backends.ops.cpu.inputs import REFERENCE, assert_close, float_weight, gaps_are_intact, integers, spaced
from tests.backends.ops.options import (
    check_activation_is_accurate,
    check_clip_is_exact,
    check_soft_cap_is_accurate,
    each_activation,
    each_norm,
    random_norm,
)

each_shape = pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (200, 130), (2, 18432)])


@each_shape
@each_norm
@pytest.mark.parametrize("way", ["with delta", "alone", "in place"])
def test_add_norm(make_ops, rows, width, centred, biased, way):
    residual, norm = spaced(rows, width).add_(3), random_norm(width, centred, biased)
    delta = spaced(rows, width) if way == "with delta" else None
    out = residual if way == "in place" else spaced(rows, width)
    expected_residual, expected = residual.clone(), torch.empty(rows, width)
    REFERENCE.add_norm(expected_residual, delta, norm, expected)
    make_ops(torch.float32).add_norm(residual, delta, norm, out)
    assert out is residual or torch.equal(residual, expected_residual)
    assert_close(out, expected)
    assert gaps_are_intact(residual) and gaps_are_intact(out)


@each_shape
@each_activation
@pytest.mark.parametrize("halves", [1, 2])
def test_activate(make_ops, rows, width, activation, halves):
    x, out, expected = spaced(rows, halves * width), spaced(rows, width), torch.empty(rows, width)
    REFERENCE.activate(x, activation, expected)
    make_ops(torch.float32).activate(x, activation, out)
    assert_close(out, expected)
    assert gaps_are_intact(out)


@each_activation
def test_activations_are_accurate(make_ops, activation):
    check_activation_is_accurate(make_ops(torch.float32), activation)


@each_shape
@pytest.mark.parametrize(("soft_cap", "clip"), [(None, None), (5, None), (5, 4)])
def test_scale(make_ops, rows, width, soft_cap, clip):
    x = spaced(rows, width)
    expected = x.clone()
    REFERENCE.scale(expected, 7.3, soft_cap, clip)
    make_ops(torch.float32).scale(x, 7.3, soft_cap, clip)
    assert_close(x, expected)
    assert gaps_are_intact(x)


def test_the_soft_cap_is_accurate(make_ops):
    check_soft_cap_is_accurate(make_ops(torch.float32))


def test_the_clip_is_exact(make_ops):
    check_clip_is_exact(make_ops(torch.float32))


@each_shape
@pytest.mark.parametrize("gated", [True, False])
def test_add_gated(make_ops, rows, width, gated):
    x, logits, out = spaced(rows, width), spaced(rows, 1) if gated else None, spaced(rows, width)
    expected = out.clone()
    REFERENCE.add_gated(x, logits, expected)
    make_ops(torch.float32).add_gated(x, logits, out)
    assert_close(out, expected)
    assert gaps_are_intact(out)


def test_take_rows(make_ops):
    x, rows, out = spaced(9, 21), integers([8, 0, 0, 3]), spaced(4, 21)
    make_ops(torch.float32).take_rows(x, rows, out)
    assert torch.equal(out, x[rows])
    assert gaps_are_intact(out)


def test_embed_from_a_negative_first_id(make_ops):
    ops, weight, out = make_ops(torch.float32), float_weight(9, 21), spaced(3, 21)
    ops.embed(integers([0, 6, 7]), ops.pack([weight]), -2, out)
    assert torch.equal(out[:2], weight.read(0, 9)[[2, 8]]) and not out[2].any()
