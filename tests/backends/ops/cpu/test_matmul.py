import pytest
import torch

from tests.backends.ops.cpu.inputs import (
    FACTOR_BYTES,
    REFERENCE,
    assert_close,
    block_weight,
    float_weight,
    gaps_are_intact,
    integers,
    spaced,
)
from tests.backends.ops.options import each_activation
from tgi_backends.ops import interface

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_block_format = pytest.mark.parametrize("name", FACTOR_BYTES)


def linear(ops, x, parts, bias=None, activation=None):
    out = spaced(len(x), sum(part.rows for part in parts))
    ops.linear(x, ops.pack(parts, bias, activation), out)
    assert gaps_are_intact(out)
    return out


def gated(ops, x, gate, up, bias=None, activation="silu"):
    out = spaced(len(x), gate.rows)
    ops.gated_linear(x, ops.pack_gated(gate, up, bias, activation), out)
    assert gaps_are_intact(out)
    return out


def as_seen_by_floats(ops, x):
    return x.bfloat16().float() if (ops.level, ops.dtype) == ("avx512_bf16", torch.bfloat16) else x


def tolerance_on_floats(ops):
    """Most x86 levels round 16-bit weights, and their inputs, to scaled int16."""
    is_exact = ops.dtype == torch.float32 or (ops.level, ops.dtype) == ("avx512_bf16", torch.bfloat16)
    return 2e-4 if ops.level.startswith("avx") and not is_exact else 2e-5


def as_seen_by_blocks(ops, x):
    if ops.dtype == torch.float32:
        return x
    blocks = x.unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(-1, keepdim=True)
    return ((blocks * torch.tensor(127.0).div(peaks)).round() * peaks / 127).flatten(1)


@each_float
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (2, 33, 7), (13, 47, 65), (25, 100, 130)])
def test_linear_on_floats(make_ops, dtype, rows, outputs, inputs):
    ops, x = make_ops(dtype), spaced(rows, inputs)
    parts, bias = [float_weight(outputs, inputs, dtype), float_weight(5, inputs, dtype)], torch.randn(outputs + 5)
    assert_close(
        linear(ops, x, parts, bias), linear(REFERENCE, as_seen_by_floats(ops, x), parts, bias), tolerance_on_floats(ops)
    )


def test_float16_weights_lose_less_than_float16_inputs_would(make_ops):
    x, parts = torch.randn(20, 960), [float_weight(64, 960, torch.float16)]
    exact = linear(REFERENCE, x, parts)
    error = linear(make_ops(torch.float16), x, parts) - exact
    assert error.norm() < (linear(REFERENCE, x.half().float(), parts) - exact).norm()


@pytest.mark.parametrize("rows", [1, 4, 13])
def test_floats_that_are_all_alike_do_not_overflow(make_ops, rows):
    values = torch.cat([torch.ones(200, 300), -torch.ones(200, 300), torch.eye(300)]).half()
    x, parts = values[[0, 200, 400, 699] * 4][:rows].float(), [interface.WeightRows(700, 300, lambda a, b: values[a:b])]
    assert_close(linear(make_ops(torch.float16), x, parts), linear(REFERENCE, x, parts), 3e-4)


def test_linear_on_more_rows_than_fit_the_cache(make_ops):
    x, parts = spaced(101, 2050), [float_weight(9, 2050)]
    assert_close(linear(make_ops(torch.float32), x, parts), linear(REFERENCE, x, parts))


@each_float
def test_gated_linear_on_floats(make_ops, dtype):
    ops, x, bias = make_ops(dtype), spaced(7, 50), 30 * torch.randn(2 * 37)
    bias[:2] = torch.tensor([-300, 300])
    gate, up = float_weight(37, 50, dtype), float_weight(37, 50, dtype)
    assert_close(gated(ops, x, gate, up, bias), gated(REFERENCE, as_seen_by_floats(ops, x), gate, up, bias))


@each_activation
@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("up_format", [None, "Q8_0"], ids=["one format", "two formats"])
def test_activations_are_fused(make_ops, activation, rows, up_format):
    ops, x, bias = make_ops(torch.float32), spaced(rows, 64), 2 * torch.randn(2 * 431)
    pair = [float_weight(431, 64), block_weight(431, 64, up_format) if up_format else float_weight(431, 64)]
    assert_close(linear(ops, x, pair, bias, activation), linear(REFERENCE, x, pair, bias, activation))
    assert_close(gated(ops, x, *pair, bias, activation), gated(REFERENCE, x, *pair, bias, activation))


@each_block_format
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_matmuls_on_blocks(make_ops, dtype, name):
    inputs = 512 if name.endswith("K") else 9 * 32
    ops, x, bias = make_ops(dtype), spaced(35, inputs), torch.randn(2 * 37)
    pair, seen = [block_weight(37, inputs, name), block_weight(37, inputs, name)], as_seen_by_blocks(ops, x)
    assert_close(linear(ops, x, pair, bias), linear(REFERENCE, seen, pair, bias))
    assert_close(gated(ops, x[:3], *pair, bias), gated(REFERENCE, seen[:3], *pair, bias))


@each_block_format
@pytest.mark.parametrize("byte", [0xFF, 0x7F, 0x80])
def test_the_largest_integers_do_not_overflow(make_ops, name, byte):
    x, parts = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 256), [block_weight(3, 256, name, byte)]
    assert_close(linear(make_ops(torch.float16), x, parts), linear(REFERENCE, x, parts))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_parts_of_different_formats(make_ops, dtype):
    ops, bias = make_ops(dtype), torch.randn(4 * 19)
    x = torch.randint(-127, 128, (5, 256)).index_fill(1, torch.arange(0, 256, 32), 127) / 64  # exact in 8 bits
    parts = [*(block_weight(19, 256, name) for name in ["Q4_K", "Q4_K", "Q6_K"]), float_weight(19, 256, dtype)]
    assert_close(linear(ops, x, parts, bias), linear(REFERENCE, x, parts, bias), tolerance_on_floats(ops))
    assert_close(gated(ops, x, *parts[1:3], bias[:38]), gated(REFERENCE, x, *parts[1:3], bias[:38]))


@pytest.mark.parametrize("kind", [*FLOATS, "Q8_0", "Q4_K", "Q6_K"], ids=str)
def test_logits_are_almost_exact_and_the_same_in_any_batch(make_ops, kind):
    quantised = isinstance(kind, str)
    weight = block_weight(45, 512, kind) if quantised else float_weight(45, 77, kind)
    ops, x = make_ops(torch.float16 if quantised else kind), spaced(53, weight.columns)
    matrix, out, alone = ops.pack([weight]), spaced(53, 45), torch.empty(1, 45)
    ops.logits(x, matrix, out)
    ops.logits(x[-1:], matrix, alone)
    assert_close(out, linear(REFERENCE, x, [weight]), 1e-4)
    assert torch.equal(alone, out[-1:])
    assert gaps_are_intact(out)


@pytest.mark.parametrize("kind", [*FLOATS, *FACTOR_BYTES], ids=str)
def test_a_row_is_the_same_in_any_batch(make_ops, kind):
    quantised = isinstance(kind, str)
    ops, x = make_ops(torch.float16 if quantised else kind), spaced(40, 256)
    parts = [block_weight(33, 256, kind) if quantised else float_weight(33, 256)]
    whole = linear(ops, x, parts)
    for count in range(1, 14):
        assert torch.equal(linear(ops, x[-count:], parts), whole[-count:])


@pytest.mark.parametrize("kind", [*FLOATS, "Q8_0", "Q4_K"], ids=str)
@pytest.mark.parametrize("outputs", [203, 430, 777, 1283])
def test_few_rows_through_many_panels_are_as_in_a_batch(make_ops, kind, outputs):
    quantised = isinstance(kind, str)
    ops, x = make_ops(torch.float16 if quantised else kind), spaced(7, 256)
    gate, up = (block_weight(outputs, 256, kind) if quantised else float_weight(outputs, 256, kind) for _ in range(2))
    bias = torch.randn(2 * outputs)
    stacked, gated_whole = linear(ops, x, [gate, up], bias), gated(ops, x, gate, up, bias)
    assert_close(stacked, linear(REFERENCE, x, [gate, up], bias), 2e-2)
    for count in (1, 2):
        assert torch.equal(linear(ops, x[:count], [gate, up], bias), stacked[:count])
        assert torch.equal(gated(ops, x[:count], gate, up, bias), gated_whole[:count])
    matrix, logits, alone = ops.pack([gate]), spaced(7, outputs), spaced(1, outputs)
    ops.logits(x, matrix, logits)
    ops.logits(x[:1], matrix, alone)
    assert torch.equal(alone, logits[:1])


@pytest.mark.parametrize("kind", [*FLOATS, *FACTOR_BYTES], ids=str)
def test_embed_gives_back_every_weight(make_ops, kind, monkeypatch):
    monkeypatch.setattr(interface, "_WEIGHTS_PER_READ", 1)
    quantised = isinstance(kind, str)
    weight = block_weight(70, 256, kind) if quantised else float_weight(70, 45, kind)
    ids, results = integers(range(98, 172)), []
    for ops in make_ops(torch.float16 if quantised else kind), REFERENCE:
        results.append(spaced(len(ids), weight.columns))
        ops.embed(ids, ops.pack([weight]), 100, results[-1])
    if quantised or tolerance_on_floats(make_ops(kind)) == 2e-5:
        assert torch.equal(*results)
    assert_close(*results, 1e-4)
    assert gaps_are_intact(results[0])


def test_a_share_without_columns_gives_its_bias(make_ops):
    bias = torch.randn(5)
    assert torch.equal(linear(make_ops(torch.float32), spaced(2, 0), [float_weight(5, 0)], bias), bias.expand(2, 5))


def test_a_nan_spoils_its_own_row_alone(make_ops):
    x = torch.randn(3, 64).index_fill(0, torch.tensor([1]), torch.nan)
    for weight in block_weight(8, 64, "Q8_0"), float_weight(8, 64):
        ops, out = make_ops(torch.float16), torch.empty(3, 8)
        ops.gated_linear(x, ops.pack_gated(weight, weight), out)
        assert out.isnan().sum(1).tolist() == [0, 8, 0]
