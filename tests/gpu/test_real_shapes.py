"""Each op and tuning candidate at real models' shapes against the reference. In the interpreter, at a toy shape."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.candidates import with_each_candidate
from benchmarks.gpu.shapes import MODELS, TOYS
from benchmarks.gpu.workloads import TOY_SIZES, Sizes, Workloads
from tests.gpu.settings import DEVICE, ON_GPU
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.triton import TritonOps

SIZES = Sizes() if ON_GPU else TOY_SIZES
CASES = [
    pytest.param(shape, name, id=f"{shape.name}: {name}")
    for shape in (MODELS if ON_GPU else TOYS[1:])
    for name in Workloads(ReferenceOps(DEVICE, shape.dtype), shape, SIZES).all()
]


def result(ops, shape, name):
    """Built anew each time, so that no candidate finds another's output."""
    torch.manual_seed(0)
    work = Workloads(ops, shape, SIZES).all()[name]()
    work.run()
    return work.out.float().cpu()


@pytest.mark.parametrize(("shape", "name"), CASES)
def test_op_equals_the_reference(shape, name):
    expected, ops = result(ReferenceOps(DEVICE, shape.dtype), shape, name), TritonOps(DEVICE, shape.dtype)

    def error():
        return ((result(ops, shape, name) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-3)).max().item()

    errors = with_each_candidate(ops, error) if ON_GPU else {"": error()}
    torch.cuda.empty_cache()  # other test processes share the GPU
    # FP8 tensor cores also round the activations, to three bits of mantissa.
    tolerance = 1e-4 if not ON_GPU else 5e-2 if name.startswith("FP8") else 2e-2
    if name.startswith("FP8 experts"):  # which round them in two matmuls
        tolerance *= 2
    assert not {candidate: error for candidate, error in errors.items() if not error < tolerance}
