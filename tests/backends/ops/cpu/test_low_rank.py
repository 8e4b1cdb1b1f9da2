import pytest
import torch

from benchmarks.gpu.synthetic import random_updates
from tests.backends.ops.cpu.inputs import REFERENCE, assert_close, gaps_are_intact, spaced


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-3)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 3, 2), (7, 64, 128), (45, 301, 77)])
def test_add_low_rank(make_ops, dtype, tolerance, rows, inputs, outputs):
    ops, updates = make_ops(dtype), random_updates(inputs, outputs)
    x, out, adapters = spaced(rows, inputs), spaced(rows, outputs), torch.arange(1, rows + 1, dtype=torch.int32) % 5
    before, expected, packed = out.clone(), out.clone(), ops.pack_low_rank(updates)
    REFERENCE.add_low_rank(x, adapters, updates, expected)
    ops.add_low_rank(x, adapters, packed, out)
    assert_close(out, expected, tolerance)
    assert gaps_are_intact(out)
    ops.add_low_rank(x[:1], adapters[:1], packed, before[:1])
    assert torch.equal(before[0], out[0])
