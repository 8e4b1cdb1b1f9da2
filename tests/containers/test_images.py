"""What the two targets of the Dockerfile hold."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, OPTConfig

from tests.containers.engine import ROOT, docker
from tests.containers.model import CASE, LLAMA, assert_answers


def canonical(pins):
    return {re.sub(r"[-_.](?=.*==)", "-", line.lower()) for line in pins.split() if "==" in line}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_every_package_is_the_pinned_one(request, target):
    image = request.getfixturevalue(f"{target}_image")
    installed = canonical(docker("run", "--rm", "--entrypoint=pip", image, "freeze"))
    assert installed <= canonical((ROOT / "constraints.txt").read_text())
    names = {pin.partition("==")[0] for pin in installed}
    assert {"torch", "transformers", "opentelemetry-sdk"} <= names
    assert ("triton" in names) == (target == "cuda")
    print(target, docker("images", "--format={{.Size}}", image))


def test_the_cuda_image_serves_without_a_gpu_and_can_compile_for_one(written_for_tgi, cuda_image):
    with written_for_tgi(image=cuda_image, user="1000", read_only=True, tmpfs=["/tmp:exec", "/data:exec"]) as stack:
        assert_answers(stack.up().wait_until_healthy())
        assert stack.http.get("/info").json()["kernels"].startswith("cpu")
        server = stack["tgi"]
        assert "/usr/local/nvidia/lib64" in server.exec("printenv", "LD_LIBRARY_PATH").split(":")
        assert "/usr/local/nvidia/bin" in server.exec("printenv", "PATH").split(":")
        server.python(COMPILE)
        kept = server.exec("find", "/data", "-type", "f")
        assert ".cubin" in kept
        assert ".so" in kept


# A kernel for an H100, and a C module such as Triton launches kernels with.
COMPILE = '''
import pathlib, sys, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src
pathlib.Path("/tmp/kernel.py").write_text("""
import triton, triton.language as tl
@triton.jit
def fill(out):
    tl.store(out, 1.0)
""")
sys.path.append("/tmp")
import kernel
triton.compile(triton.compiler.ASTSource(kernel.fill, {"out": "*fp32"}), GPUTarget("cuda", 90, 32))
compile_module_from_src("""#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }""", "probe")
'''


def test_the_cpu_image_hides_gpus_whatever_it_is_given(cpu_image):
    show = "import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    assert docker("run", "--rm", "--env=CUDA_VISIBLE_DEVICES=0,1", "--entrypoint=python", cpu_image, "-c", show) == "''"


def test_the_cpu_image_serves_through_transformers(written_for_tgi, tmp_path):
    """torch lost files to make the image small, and transformers imports far more of it than our own models do."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "ffn_dim": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "init_std": 0.5}
    model = AutoModelForCausalLM.from_config(OPTConfig(vocab_size=576, do_layer_norm_before=False, **sizes)).eval()
    tokenizer = AutoTokenizer.from_pretrained(LLAMA)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    expected = model.generate(**tokenizer(CASE["prompt"], return_tensors="pt"), max_new_tokens=4)[0, -4:].tolist()
    with written_for_tgi(volumes=[f"{tmp_path}/model:/model:ro"]) as stack:
        body = {"inputs": CASE["prompt"], "parameters": {"max_new_tokens": 4, "details": True}}
        tokens = stack.up().wait_until_healthy().http.post("/generate", json=body).json()["details"]["tokens"]
        assert [token["id"] for token in tokens] == expected
