"""Any rectangle of a stored tensor, or of its transpose, reads as torch slices it."""

import random

import pytest
import torch
from safetensors.torch import save_file

from tgi_backends.checkpoints.sources.folder import read_folder
from tgi_backends.checkpoints.sources.memory import read_weight_dict
from tgi_backends.checkpoints.sources.transposed import Transposed


def stored(source, tensor, folder):
    if source == "weight_dict":
        return read_weight_dict({"a": tensor})["a"]
    if source == "safetensors":
        save_file({"a": tensor}, folder / "model.safetensors")
    else:
        torch.save({"a": tensor}, folder / "pytorch_model.bin")
    return read_folder(folder)["a"]


@pytest.mark.parametrize("source", ["safetensors", "bin", "weight_dict"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(), (9,), (70, 130), (3, 70, 5), (2, 3, 4, 5), (1100, 1030)])
def test_a_rectangle_is_that_part_of_the_tensor(source, dtype, shape, tmp_path):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    plain, generator = stored(source, tensor, tmp_path), random.Random(0)
    for view, whole in ((plain, tensor), (Transposed(plain), tensor.mT if len(shape) > 1 else tensor)):
        assert view.shape == whole.shape
        matrix = whole.reshape(-1, whole.shape[-1] if len(shape) > 1 else 1)
        assert view.read(0, len(matrix)).tobytes() == raw(matrix)
        for _ in range(12):
            (start, stop), (first, last) = (sorted(generator.choices(range(size + 1), k=2)) for size in matrix.shape)
            part = view.read(start, stop, range(first, last))
            assert part.shape == (stop - start, (last - first) * dtype.itemsize)
            assert part.tobytes() == raw(matrix[start:stop, first:last])


def raw(matrix):
    return torch.empty(matrix.numel(), dtype=matrix.dtype).copy_(matrix.flatten()).view(torch.uint8).numpy().tobytes()
