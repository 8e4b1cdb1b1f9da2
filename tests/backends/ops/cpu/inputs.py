"""Random inputs that every test of the C++ kernels draws on."""

import gguf
import torch

from tgi_backends.ops.interface import WeightRows
from tgi_backends.ops.reference import ReferenceOps

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
# Where a block's float16 factors lie. Any bytes will do for the rest.
FACTOR_BYTES = {
    "Q8_0": slice(0, 2),
    "Q4_0": slice(0, 2),
    "Q4_1": slice(0, 4),
    "Q5_0": slice(0, 2),
    "Q5_1": slice(0, 4),
    "Q4_K": slice(0, 4),
    "Q5_K": slice(0, 4),
    "Q6_K": slice(208, 210),
}


def float_weight(rows, columns, dtype=torch.float32):
    values = (torch.randn(rows, columns) / max(columns, 1) ** 0.5).to(dtype)
    return WeightRows(rows, columns, lambda start, stop: values[start:stop])


def block_weight(rows, columns, name, byte=None):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = torch.randint(256, (rows, columns // weights, size), dtype=torch.uint8)
    if byte is not None:
        blocks.fill_(byte)
    factors = blocks[..., FACTOR_BYTES[name]]
    scale = 1e-4 if weights == 256 else 1e-3 if name == "Q8_0" else 1e-2
    factors.copy_((torch.randn(*factors.shape[:2], factors.shape[2] // 2) * scale).half().view(torch.uint8))
    return WeightRows(rows, columns, lambda start, stop: blocks.flatten(1)[start:stop], name)


def spaced(rows, columns):
    """Random rows with NaNs between them, which a kernel must neither read nor overwrite."""
    buffer = torch.full((rows, columns + 3), torch.nan)
    buffer[:, 1 : columns + 1] = torch.randn(rows, columns)
    return buffer[:, 1 : columns + 1]


def gaps_are_intact(rows):
    return int(rows._base.isnan().sum()) == 3 * len(rows)


def integers(values):
    return torch.as_tensor(values, dtype=torch.int32)


def assert_close(actual, expected, tolerance=2e-5):
    """Within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
