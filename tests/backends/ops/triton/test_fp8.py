"""FP8 weights on a GPU with FP8 tensor cores, where activations are rounded to E4M3 as well."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, silu

from benchmarks.gpu.synthetic import dequantised, random_weight
from tests.backends.ops.triton.comparing import activations, assert_matches, blank
from tests.backends.ops.triton.test_matmul_candidates import assert_passes, each_candidate
from tgi_backends.ops.interface import Routing

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, under the interpreter
]


def multiply(x, weight):
    scales = x.float().abs().amax(-1, keepdim=True) / 448
    rounded = (x.float() * (1 / scales)).to(torch.float8_e4m3fn).float() * scales
    return rounded @ dequantised(weight).read(0, weight.rows).to(x.device).T


def assert_close(actual, expected):
    """Rounding x moves a row by 3%. A GPU's division may tip a few values the other way, which moves it far less."""
    assert_matches(actual, expected, torch.bfloat16)


def with_one_scale_in_each_row(weight):
    blocks = weight.read(0, weight.rows).clone().view(weight.rows, -1, 132)
    blocks[:, 1:, :4] = blocks[:, :1, :4]
    return replace(weight, read=lambda start, stop: blocks[start:stop].flatten(1))


@pytest.mark.parametrize(("name", "rows"), [("FP8_G128", 2), ("FP8_G32", 20), ("FP8_G128", 260)])
def test_each_row_is_rounded_by_its_own_scale(make_ops, name, rows):
    ops, gate, up = make_ops(torch.float16), random_weight(40, 512, name), random_weight(40, 512, name)
    x, out = activations(ops, rows + 3, 512), blank(ops, rows + 3, 40)
    x[0] *= 0.05
    x[-3], x[-2], x[-1] = 0, 6e4, torch.nan
    ops.gated_linear(x, ops.pack_gated(gate, up), out)
    assert_close(out[:rows].clone(), silu(multiply(x[:rows], gate)) * multiply(x[:rows], up))
    assert not out[-3].any()


def test_experts(make_ops):
    ops = make_ops(torch.float16)
    gates, ups, downs = ([random_weight(128, 128, "FP8_G128") for _ in range(3)] for _ in range(3))
    x, out, logits = activations(ops, 5, 128), blank(ops, 5, 128), torch.randn(5, 3, device=ops.device)
    ops.mix_experts(x, logits, ops.pack_experts(gates, ups, downs), Routing(3, normalise=True), out)
    inner = [(silu(multiply(x, gate)) * multiply(x, up)).half() for gate, up in zip(gates, ups, strict=True)]
    assert_close(out, (torch.stack(list(map(multiply, inner, downs)), 2) * logits.softmax(1)[:, None]).sum(2))


@pytest.mark.parametrize("is_gated", [True, False])
def test_weights_with_one_scale_in_each_row_can_use_scaled_mm(make_ops, monkeypatch, is_gated):
    ops = make_ops(torch.bfloat16)
    gate, up = (with_one_scale_in_each_row(random_weight(32, 256, "FP8_G128")) for _ in range(2))
    matrix = ops.pack_gated(gate, up, None, "gelu") if is_gated else ops.pack([gate], None, "gelu")
    x, op = activations(ops, 5, 256), ops.gated_linear if is_gated else ops.linear
    out, met = x.new_empty(5, 32), []
    for name, trial in each_candidate(ops, monkeypatch, lambda: op(x, matrix, out)):
        op(x, matrix, out.fill_(torch.nan))
        assert_close(out, gelu(multiply(x, gate)) * (multiply(x, up) if is_gated else 1))
        assert_passes(trial, name)
        met.append(name)
    assert met == ["tiles in 1 splits", "scaled_mm"]
