"""Each op at real models' shapes against the reference. Without a card, at one toy shape in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.shapes import MODELS, TOYS
from benchmarks.gpu.workloads import TOY_SIZES, Sizes, Workloads
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.triton import TritonOps

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_CARD else torch.device("cpu")
SIZES = Sizes() if ON_CARD else TOY_SIZES
CASES = [
    pytest.param(shape, name, id=f"{shape.name}: {name}")
    for shape in (MODELS if ON_CARD else TOYS[1:])
    for name in Workloads(ReferenceOps(DEVICE, shape.dtype), shape, SIZES).all()
]


def result(kind, shape, name):
    torch.manual_seed(0)
    work = Workloads(kind(DEVICE, shape.dtype), shape, SIZES).all()[name]()
    work.run()
    out = work.out.float().cpu()
    del work
    torch.cuda.empty_cache()  # other test processes share the card
    return out


@pytest.mark.parametrize(("shape", "name"), CASES)
def test_op_equals_the_reference(shape, name):
    actual, expected = result(TritonOps, shape, name), result(ReferenceOps, shape, name)
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-3)
    assert error.max() < (2e-2 if ON_CARD else 1e-4)
