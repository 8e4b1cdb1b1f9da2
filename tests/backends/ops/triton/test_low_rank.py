import pytest
import torch

from benchmarks.gpu.synthetic import random_updates
from tests.backends.ops.triton.comparing import activations, assert_matches, widened


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 8, 20), (21, 301, 150)])
def test_add_low_rank(ops, reference, rows, inputs, outputs):
    updates = random_updates(inputs, outputs)
    x, out = activations(ops, rows, inputs), activations(ops, rows, outputs)
    adapters = torch.arange(1, rows + 1, dtype=torch.int32, device=ops.device) % 5
    expected = widened(out)
    reference.add_low_rank(x, adapters, reference.pack_low_rank(updates), expected)
    ops.add_low_rank(x, adapters, ops.pack_low_rank(updates), out)
    assert_matches(out, expected)
