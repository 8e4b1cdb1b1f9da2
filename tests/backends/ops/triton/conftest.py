"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter, with a GPU's launch settings."""

import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# The interpreter has no arithmetic in bfloat16.
DTYPES = ["float32", "float16", "bfloat16"] if ON_GPU else ["float32", "float16"]


@pytest.fixture(autouse=True)
def _seeded():
    pytest.importorskip("triton")
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture
def make_ops(device):
    from tgi_backends.ops.triton import TritonOps
    from tgi_backends.ops.triton.launch import Gpu

    # Few multiprocessors, so that the interpreter has few splits of each sequence to go through.
    default = None if ON_GPU else Gpu(multiprocessors=2, shared_memory=227 << 10)
    return lambda dtype, gpu=default: TritonOps(device, dtype, gpu)


@pytest.fixture(params=DTYPES)
def ops(request, make_ops):
    return make_ops(getattr(torch, request.param))


@pytest.fixture
def reference(device):
    from tgi_backends.ops.reference import ReferenceOps

    return ReferenceOps(device, torch.float32)
