import pytest
import torch

from benchmarks.gpu.synthetic import integers
from tests.backends.ops.options import (
    check_activation_is_accurate,
    check_clip_is_exact,
    check_soft_cap_is_accurate,
    each_activation,
    each_norm,
    random_norm,
)
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened
from tgi_backends.ops.interface import Norm, WeightRows


@pytest.mark.parametrize("with_delta", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (37, 200), (5, 5120)])
def test_add_norm(ops, reference, rows, width, with_delta):
    residual, out = activations(ops, rows, width), blank(ops, rows, width)
    delta = activations(ops, rows, width) if with_delta else None
    norm = random_norm(width, False, False, ops.device)
    expected_residual, expected = widened(residual), widened(out)
    reference.add_norm(expected_residual, delta, norm, expected)

    ops.add_norm(residual, delta, norm, out)

    assert_matches(residual, expected_residual)
    assert_matches(out, expected)


@each_norm
def test_each_norm_in_place(ops, reference, centred, biased):
    x, norm = activations(ops, 7, 200).add_(3), random_norm(200, centred, biased, ops.device)
    expected = widened(x)
    reference.add_norm(widened(x), None, norm, expected)
    ops.add_norm(x, None, norm, x)
    assert_matches(x, expected)


def test_a_norm_in_place_of_some_columns_of_a_wide_buffer(ops, reference):
    whole, norm = activations(ops, 2, 18500), random_norm(18432, True, True, ops.device)
    expected = widened(whole)
    for each, x in ((reference, expected[:, 20:18452]), (ops, whole[:, 20:18452])):
        each.add_norm(x, None, norm, x)
    assert_matches(whole, expected)


def test_add_norm_squares_large_activations_without_overflow(ops):
    residual = torch.full((2, 64), 30000.0, dtype=ops.dtype, device=ops.device)
    out = blank(ops, 2, 64)
    ops.add_norm(residual, None, Norm(torch.ones(64, device=ops.device), 1e-5), out)
    assert_matches(out, torch.ones(2, 64, device=ops.device))


@each_activation
@pytest.mark.parametrize("halves", [1, 2])
def test_activate(ops, reference, activation, halves):
    x, out = activations(ops, 3, halves * 1100), blank(ops, 3, 1100)
    expected = widened(out)
    reference.activate(x.float(), activation, expected)
    ops.activate(x, activation, out)
    assert_matches(out, expected)


@each_activation
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
def test_activations_are_accurate(make_ops, activation):
    check_activation_is_accurate(make_ops(torch.float32), activation)


@pytest.mark.parametrize(("soft_cap", "clip"), [(None, None), (5, None), (5, 4)])
def test_scale(ops, reference, soft_cap, clip):
    x = activations(ops, 3, 1100)
    expected = widened(x)
    reference.scale(expected, 7.3, soft_cap, clip)
    ops.scale(x, 7.3, soft_cap, clip)
    assert_matches(x, expected)


def test_the_soft_cap_is_accurate(make_ops):
    check_soft_cap_is_accurate(make_ops(torch.float16))


def test_the_clip_is_exact(make_ops):
    check_clip_is_exact(make_ops(torch.float32))


def test_embed_from_a_negative_first_id(ops):
    table, out = torch.randn(9, 32), blank(ops, 3, 32)
    ops.embed(integers([0, 6, 7], ops.device), ops.pack([WeightRows(9, 32, lambda a, b: table[a:b])]), -2, out)
    assert_matches(out, torch.stack([table[2], table[8], torch.zeros(32)]).to(ops.device))


def test_take_rows(ops):
    x, out = activations(ops, 9, 1100), blank(ops, 3, 1100)
    ops.take_rows(x, integers([0, 4, 8], ops.device), out)
    assert_matches(out, x[::4].float())


def test_take_no_rows(ops):
    out = blank(ops, 0, 1100)
    ops.take_rows(activations(ops, 9, 1100), integers([], ops.device), out)
    assert out._base.isnan().all()


@pytest.mark.parametrize("gated", [True, False])
def test_add_gated(ops, reference, gated):
    x, out = activations(ops, 19, 1100), activations(ops, 19, 1100)
    gate_logits = torch.randn(19, 5, device=ops.device)[:, 4:] if gated else None
    expected = widened(out)
    reference.add_gated(x.float(), gate_logits, expected)
    ops.add_gated(x, gate_logits, out)
    assert_matches(out, expected)
