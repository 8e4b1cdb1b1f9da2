"""Whichever kernel the tuner picks, a matmul gives the same."""

import pytest
import torch

from benchmarks.gpu.synthetic import dequantised, random_weight
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened


def each_candidate(ops, monkeypatch, run):
    """Yield each candidate's name and its shape's trial, with the tuner set to pick it."""
    offers, picked = [], []

    def choose(shape, candidates, make_trial, rows):
        offers.append((candidates, make_trial))
        return (picked or candidates)[0]

    monkeypatch.setattr(ops.tuner, "choose", choose)
    run()
    candidates, make_trial = offers[0]
    trial = make_trial()
    for name in candidates:
        picked[:] = [name]
        yield name, trial


def assert_passes(trial, name):
    error = (trial.run(name).float() - trial.expected).norm(dim=1) / trial.expected.norm(dim=1)
    assert error.max() < trial.tolerance


@pytest.mark.parametrize(
    ("block_format", "is_gated", "activation", "rows", "capability", "wanted"),
    [
        (None, True, "silu", 1, 90, {"row", "cublas", "tiles in 4 splits", "tiles in 2 splits"}),
        (None, False, "gelu", 1, 90, {"row", "cublas", "tiles in 4 splits", "tiles in 2 splits"}),
        ("INT4_G128", False, None, 1, 90, {"tiles in 2 splits", "row"}),
        ("Q5_K", True, "gelu_tanh", 40, 90, {"tiles in 2 splits", "cublas"}),
        ("INT8_G32", False, "relu", 257, 90, {"cublas", "tiles in 1 splits"}),
        ("FP8_G128", True, "silu", 3, 75, {"tiles in 4 splits", "tiles in 2 splits", "cublas"}),
    ],
)
def test_every_candidate(
    make_ops, reference, monkeypatch, block_format, is_gated, activation, rows, capability, wanted
):
    from tgi_backends.ops.triton.launch import Gpu

    ops = make_ops(torch.float16, Gpu(2, 64 << 10, capability))
    width = 1280 if block_format == "INT4_G128" else 512  # which two splits share unevenly, and evenly
    parts = [random_weight(40, width, block_format) for _ in range(1 + is_gated)]
    bias = torch.randn(40 * len(parts), device=ops.device)
    x, out = activations(ops, rows, width), blank(ops, rows, 40)
    expected = widened(out)
    matrix = ops.pack_gated(*parts, bias, activation) if is_gated else ops.pack(parts, bias, activation)
    op = "gated_linear" if is_gated else "linear"
    getattr(reference, op)(x.float(), reference.pack([dequantised(part) for part in parts], bias, activation), expected)
    met = set()
    for name, trial in each_candidate(ops, monkeypatch, lambda: getattr(ops, op)(x, matrix, out)):
        out.fill_(torch.nan)
        getattr(ops, op)(x, matrix, out)
        assert_matches(out, expected)
        assert_passes(trial, name)
        met.add(name)
    assert met == wanted


def test_each_activation_is_tuned_apart(make_ops, monkeypatch):
    ops, weight, shapes = make_ops(torch.float16), random_weight(8, 32), set()
    monkeypatch.setattr(ops.tuner, "choose", lambda shape, *_: shapes.add(shape) or "cublas")
    for activation in (None, "gelu", "relu"):
        ops.linear(activations(ops, 1, 32), ops.pack([weight], None, activation), blank(ops, 1, 8))
    assert len(shapes) == 3


def test_a_large_weight_is_widened_in_pieces(make_ops, reference, monkeypatch):
    from tgi_backends.ops.triton import matmul

    monkeypatch.setattr(matmul, "_WEIGHTS_WIDENED_AT_ONCE", 1)
    ops, weight = make_ops(torch.float16), random_weight(300, 64, "Q5_1")
    x, out, bias = activations(ops, 260, 64), blank(ops, 260, 300), torch.randn(300, device=ops.device)
    expected = widened(out)
    reference.linear(x.float(), reference.pack([dequantised(weight)], bias), expected)
    ops.linear(x, ops.pack([weight], bias), out)
    assert_matches(out, expected)
