"""Quantised models against float32 transformers on their dequantised weights."""

import shutil
from importlib.util import find_spec

import httpx
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.backends.checkpoints.folders import edit_json, load
from tests.backends.checkpoints.quantised_files import FORMS, quantise_folder
from tests.backends.checkpoints.test_quantised import joined
from tests.support.engines import generate, logprobs, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tests.support.server import Server
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.models import TpPartModel

DENSE = ("qwen2", {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 1})
SPARSE = (
    "qwen2_moe",
    {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 136, "shared_expert_intermediate_size": 40},
)
SCHEMES = ["eetq", "bitsandbytes-nf4", "fp8"]
ON_GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")


def stored(folder, form, family=DENSE):
    """Makes the checkpoint, head included, and gives transformers' model of the same values."""
    make_model(folder / "model", family[0], **family[1])
    shutil.copytree(folder / "model", folder / "floats")
    floats = quantise_folder(folder / "model", FORMS[form], lambda name: "_proj" in name or "lm_head" in name)
    return folder / "model", reference_of(folder / "floats", floats)


def rounded(folder, flag, family):
    make_model(folder / "model", family[0], **family[1])
    shutil.copytree(folder / "model", folder / "floats")
    checkpoint = load(folder / "model", quantize=flag, data_type="float32")
    floats = {spec.name: joined(checkpoint, role, 1).view(spec.shape) for role, spec in checkpoint.weights.items()}
    return folder / "model", reference_of(folder / "floats", floats)


def reference_of(folder, floats):
    save_file({name: tensor.contiguous() for name, tensor in floats.items()}, folder / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def check(path, reference, kernels, **kvargs):
    prompt, device = random_prompt(9), "cuda" if kernels == "triton" and ON_GPU else "cpu"
    with running_engine(path, kernels=kernels, device=device, max_step_tokens=16, **kvargs) as engine:
        (output,) = generate(engine, request(prompt, 3))
    assert logprobs(output) == pytest.approx(greedy(reference, prompt, 3)[1], abs=TOLERANCE)


@pytest.mark.parametrize("form", FORMS)
def test_stored_forms(form, tmp_path):
    path, reference = stored(tmp_path, form)
    for kernels in ("cpu", "reference"):
        check(path, reference, kernels)


@pytest.mark.parametrize("form", ["gptq act-order", "awq", "fp8 by row", "nf4 nested"])
def test_stored_experts(form, tmp_path):
    check(*stored(tmp_path, form, SPARSE), "cpu")


@pytest.mark.parametrize(
    ("family", "kernels", "experts"),
    [
        ("qwen3_moe", "cpu", {"moe_intermediate_size": 96, "num_experts": 3}),
        ("gpt_oss", "cpu", {"intermediate_size": 96, "num_local_experts": 3}),
    ],
)
def test_stacks_of_mxfp4_experts(family, kernels, experts, tmp_path):
    reference = make_model(tmp_path, family, hidden_size=64, num_experts_per_tok=2, **experts)
    tensors = reference.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name).mT if family == "gpt_oss" else tensors.pop(name)
        groups = (*stack.shape[:2], stack.shape[2] // 32)
        tensors[f"{name}_blocks"] = blocks = torch.randint(256, (*groups, 16)).byte()
        tensors[f"{name}_scales"] = scales = torch.randint(121, 124, groups).byte()
        stack.copy_(convert_moe_packed_tensors(blocks, scales).mT)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    check(tmp_path, reference, kernels)


@pytest.mark.parametrize("family", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("flag", SCHEMES)
def test_rounded_at_load(flag, family, tmp_path):
    check(*rounded(tmp_path, "eetq" if flag == "fp8" else flag, family), "cpu", quantize=flag)


@needs_triton
def test_act_order_on_triton(tmp_path):
    check(*stored(tmp_path, "gptq act-order"), "triton")


@needs_triton
def test_rounded_at_load_on_triton(tmp_path):
    check(*rounded(tmp_path, "fp8", ("llama", {"num_hidden_layers": 1})), "triton", quantize="fp8")


@pytest.mark.parametrize("name", ["baichuan-13b", "baichuan2-13b"])
def test_baichuan_in_int8_stays_close_to_its_own_code(name):
    case, path = cases(name)[0], FIXTURES / name
    model = TpPartModel(
        {"weight_dir": path, "mode": ["triton_int8weight"], "max_total_token_num": 512, "device": "cpu"}
    )
    prompt = torch.tensor(case["input_ids"])
    length = torch.tensor([len(prompt)])
    logits = model.forward(1, len(prompt), len(prompt), prompt, model.req_manager.alloc(1), torch.tensor([0]), length)
    assert float(logits.log_softmax(-1)[0, case["generated_ids"][0]]) == pytest.approx(case["logprobs"][0], abs=0.1)


@pytest.mark.parametrize(
    ("make", "kind", "flag", "logged"),
    [(stored, "gptq act-order", "marlin", "GPTQ INT4"), (rounded, "bitsandbytes-nf4", "bitsandbytes-nf4", "Q4_K")],
    ids=["stored", "rounded"],
)
def test_on_shards(make, kind, flag, logged, tmp_path):
    path, reference = make(tmp_path, kind, SPARSE)
    parameters = {"max_new_tokens": 4, "details": True, "decoder_input_details": True, "ignore_eos": True}
    body = {"inputs": "The quick brown fox jumps over the lazy dog.", "parameters": parameters}
    flags = ("--num-shard", 2, "--quantize", flag, "--dtype", "float32", "--max-batch-total-tokens", 512)
    with Server(path, *flags) as server:
        details = httpx.post(f"{server.url}/generate", json=body, timeout=120, trust_env=False).json()["details"]
        assert logged in server.log
    tokens = details["prefill"] + details["tokens"]
    fed = torch.tensor([token["id"] for token in tokens])
    expected = reference(fed[None, :-1]).logits[0].log_softmax(-1).gather(1, fed[1:, None])[:, 0]
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=2e-3)
