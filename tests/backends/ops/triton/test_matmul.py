import pytest
import torch

from benchmarks.gpu.synthetic import BLOCK_FORMATS, dequantised, integers, random_weight
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened
from tgi_backends.ops import interface

ROW_COUNTS = [1, 19, 70]  # one for each tiling


def width_for(block_format):
    """A whole number of blocks, but not of the widest tiles."""
    return 200 if block_format is None else 768 if block_format.endswith("K") else 160


def check_linear(ops, reference, parts, rows, bias=None, out_dtype=None):
    x, out = activations(ops, rows, parts[0].columns), blank(ops, rows, sum(part.rows for part in parts), out_dtype)
    expected = widened(out)
    reference.linear(x.float(), reference.pack([dequantised(part) for part in parts], bias), expected)
    ops.linear(x, ops.pack(parts, bias), out)
    assert_matches(out, expected, ops.dtype)


@pytest.mark.parametrize("block_format", BLOCK_FORMATS)
def test_blocks_are_taken_apart_as_the_gguf_package_does_it(block_format):
    gguf = pytest.importorskip("gguf")
    weight = random_weight(5, 512, block_format)
    expected = gguf.dequantize(weight.read(0, 5).numpy(), gguf.GGMLQuantizationType[block_format])
    torch.testing.assert_close(dequantised(weight).read(0, 5), torch.from_numpy(expected), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("block_format", BLOCK_FORMATS)
def test_weights_stay_quantised(make_ops, block_format):
    weight = random_weight(8, 512, block_format)
    planes = make_ops(torch.float16).pack([weight]).matmuls[0].factor.weight
    assert sum(plane.nbytes for plane in planes if torch.is_tensor(plane)) <= 1.12 * weight.read(0, 8).nbytes


@pytest.mark.parametrize("block_format", [None, *BLOCK_FORMATS])
def test_linear(ops, reference, block_format, monkeypatch):
    monkeypatch.setattr(interface, "_WEIGHTS_PER_READ", 3000)
    parts = [random_weight(rows, width_for(block_format), block_format) for rows in (33, 7)]
    for rows in ROW_COUNTS[:2]:
        check_linear(ops, reference, parts, rows)


@pytest.mark.parametrize("rows", ROW_COUNTS)
@pytest.mark.parametrize("formats", [(None, None, None), ("Q4_K", None, "Q6_K")], ids=str)
def test_linear_with_a_bias_into_float32(ops, reference, formats, rows):
    parts = [random_weight(48, 256, block_format) for block_format in formats]
    check_linear(ops, reference, parts, rows, torch.randn(144, device=ops.device), torch.float32)


def test_no_rows_write_nothing(ops):
    out = blank(ops, 0, 48)
    ops.linear(activations(ops, 0, 256), ops.pack([random_weight(48, 256)]), out)
    assert out._base.isnan().all()


def test_dense_linear_with_a_bias(ops, reference):
    check_linear(ops, reference, [random_weight(48, 256)], 5, torch.randn(48, device=ops.device))


@pytest.mark.parametrize("rows", ROW_COUNTS)
@pytest.mark.parametrize(("formats", "biased"), [((None, None), True), (("Q4_K", "Q5_0"), False)], ids=str)
def test_gated_linear(ops, reference, formats, biased, rows):
    gate, up = (random_weight(75, 256, block_format) for block_format in formats)
    bias = torch.randn(150, device=ops.device) if biased else None
    x, out = activations(ops, rows, 256), blank(ops, rows, 75)
    expected = widened(out)
    reference.gated_linear(x.float(), reference.pack_gated(dequantised(gate), dequantised(up), bias), expected)
    ops.gated_linear(x, ops.pack_gated(gate, up, bias), out)
    assert_matches(out, expected)


@pytest.mark.parametrize("block_format", [None, *BLOCK_FORMATS])
def test_embed_gives_zeros_for_the_ids_of_other_ranks(ops, reference, block_format):
    weight = random_weight(20, width_for(block_format), block_format)
    ids, out = integers([0, 99, 100, 107, 119, 120], ops.device), blank(ops, 6, weight.columns)
    expected = widened(out)
    reference.embed(ids, reference.pack([dequantised(weight)]), 100, expected)
    ops.embed(ids, ops.pack([weight]), 100, out)
    assert_matches(out, expected)


@pytest.mark.parametrize("block_format", ["Q4_K", "Q6_K", "INT4_G128"])
def test_codes_are_unpacked_in_bfloat16(make_ops, block_format):
    ops, weight = make_ops(torch.bfloat16), random_weight(4, 256, block_format)
    out = blank(ops, 4, 256, torch.float32)
    ops.embed(integers(range(4), ops.device), ops.pack([weight]), 0, out)
    assert_matches(out, dequantised(weight).read(0, 4).to(ops.device), torch.bfloat16)
