"""Reading parts of stored tensors: the right bytes, in little memory, and once."""

import random
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.checkpoints.folders import copy_fixture, refusal
from tgi_backends.checkpoints.sources import mapped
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


@pytest.mark.parametrize("source", ["safetensors", "bin"])
def test_the_pages_of_a_file_do_not_pile_up(source, tmp_path, monkeypatch):
    tensor, process = stored(source, torch.ones(16384, 1024), tmp_path), psutil.Process()
    monkeypatch.setattr(mapped, "_MOST_MAPPED", (8 << 20) / process.memory_info().rss)
    before, most = process.memory_info().rss, 0
    for start in range(0, 16384, 256):
        tensor.read(start, start + 256, range(512))
        most = max(most, process.memory_info().rss - before)
    assert most < 32 << 20  # of the file's 64 MiB


def test_a_matrix_that_is_read_by_columns_is_mapped_once(tmp_path, monkeypatch):
    tensor, loads, load = Transposed(stored("bin", torch.ones(1024, 1024), tmp_path)), [], torch.load
    monkeypatch.setattr(mapped, "_MOST_MAPPED", 0)
    monkeypatch.setattr(torch, "load", lambda *given, **named: loads.append(named["mmap"]) or load(*given, **named))
    for start in range(0, 1024, 64):
        tensor.read(start, start + 64)
    assert loads == [True]


@pytest.mark.parametrize("source", ["safetensors", "bin"])
def test_a_file_that_is_replaced_while_it_loads_is_named(source, tmp_path):
    tensor = stored(source, torch.ones(4, 4), tmp_path)
    stored(source, torch.ones(2, 4), tmp_path)
    assert "changed while it was being read" in refusal(tensor.read, 0, 4)


def test_checking_safetensors_does_not_import_torch(tmp_path):
    """With all that a check might read: a tied bfloat16 head, and a matrix in GPTQ's act-order."""
    folder = copy_fixture("llama3-tied", tmp_path, quantization_config={"quant_method": "gptq", "group_size": 32})
    state, stem = load_file(folder / "model.safetensors"), "model.layers.0.mlp.down_proj"
    rows, columns = state.pop(f"{stem}.weight").shape
    state |= {
        "lm_head.weight": state["model.embed_tokens.weight"].clone(),
        f"{stem}.qweight": torch.zeros(columns // 8, rows, dtype=torch.int32),
        f"{stem}.qzeros": torch.zeros(columns // 32, rows // 8, dtype=torch.int32),
        f"{stem}.scales": torch.ones(columns // 32, rows, dtype=torch.float16),
        f"{stem}.g_idx": torch.arange(columns, dtype=torch.int32) % (columns // 32),
    }
    (folder / "model.safetensors").unlink()
    save_file(state, folder / "model.safetensors")
    code = """
import sys
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model
report = check_model(Kvargs.parse({"weight_dir": sys.argv[1], "max_seq_length": None, "device": "cpu"}))
print(report.problems, "GPTQ" in report.quantisation, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "[] True False\n"
