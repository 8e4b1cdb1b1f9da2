"""GGUF files of each architecture, against transformers or the authors' code on the model that they were made from."""

import json
import re

import gguf
import numpy as np
import pytest
import torch

from tests.backends.checkpoints.folders import edit_json, load, refusal
from tests.backends.checkpoints.gguf_conversion import as_float32, converted_config, converted_pieces, converted_weights
from tests.backends.checkpoints.gguf_files import random_blocks, write_gguf
from tests.support.adapters import make_adapter
from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tests.support.ranks import answers, rank_processes
from tests.support.tiny_models import make_model, random_prompt
from tgi_backends.hub.locate import locate_model
from tgi_backends.text.chat import load_chat
from tgi_backends.text.tokenizer import load_tokenizer

PIECES = FIXTURES / "baichuan-7b" / "tokenizer.model"
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9, "final_logit_softcapping": 4.0}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.2, 1.3],
    "long_factor": [2.0, 4.0, 6.0],
    "attention_factor": 1.3,
    "original_max_position_embeddings": 32,
}
# The architecture in the file, the `model_type`, and the config.
MODELS = {
    "mixtral": ("llama", "mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 100}),
    "qwen2moe": ("qwen2moe", "qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 37}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", {**EXPERTS, "head_dim": 16, "norm_topk_prob": True}),
    "gemma": ("gemma", "gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", "gemma2", {**GEMMA, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3", "gemma3_text", {**GEMMA, "num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPES}),
    "phi3": ("phi3", "phi3", {"sliding_window": 9}),
    "phi3, longrope": ("phi3", "phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
}
PROMPTS = [random_prompt(20), random_prompt(40, seed=1)]


def convert(folder, name, **changes):
    """transformers' model, and the metadata and arrays of its GGUF file."""
    architecture, model_type, config = MODELS[name]
    model = make_model(folder / "source", model_type, vocab_size=768, **config | changes)
    config = model.config.to_dict()
    metadata = converted_config(architecture, config) | converted_pieces(PIECES, 768)
    return model, metadata, converted_weights(architecture, config, model.state_dict())


def assert_answers_like(model, path, run=answers, **kvargs):
    for prompt, (tokens, logprobs) in zip(PROMPTS, run(path, PROMPTS, 4, kernels="cpu", **kvargs), strict=True):
        fed = torch.tensor([prompt + tokens])
        with torch.no_grad():
            expected = model(fed[:, :-1]).logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
        assert tokens == expected.indices.tolist()
        assert logprobs == pytest.approx(expected.values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_answers_as_its_source(name, tmp_path):
    model, metadata, arrays = convert(tmp_path, name)
    assert_answers_like(model, write_gguf(tmp_path / "model.gguf", metadata, as_float32(arrays)))


@pytest.mark.parametrize("layout", ["a tensor for each expert", "gate and up in one"])
def test_other_layouts_of_experts(layout, tmp_path):
    model, metadata, arrays = convert(tmp_path, "mixtral")
    for name in [name for name in arrays if "_exps" in name]:
        if layout == "a tensor for each expert":
            arrays |= {name.replace("_exps", f".{index}"): weight for index, weight in enumerate(arrays.pop(name))}
        elif "gate" in name:
            halves = arrays.pop(name), arrays.pop(name.replace("gate", "up"))
            arrays[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
    assert_answers_like(model, write_gguf(tmp_path / "model.gguf", metadata, as_float32(arrays)))


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_repacked_types_in_every_role(world_size, tmp_path):
    """Two shards cut the experts inside their only block."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    model, metadata, arrays = convert(tmp_path, "qwen3moe", **sizes, num_experts=3, num_experts_per_tok=2)
    tensors, state = as_float32(arrays), model.state_dict()
    kinds = {"embd|q|gate_exps|0.ffn_down_exps": "IQ4_XS", "k|output": "IQ4_NL", "v|up_exps|1.ffn_down_exps": "Q3_K"}
    for seed, (name, array) in enumerate(arrays.items()):
        for pattern, kind in kinds.items():
            if re.search(rf"({pattern})\.weight", name):
                tensors[name] = random_blocks(array.shape, kind, seed)
                array[:] = gguf.dequantize(*tensors[name])  # which is a view of the model's weight
    assert np.shares_memory(arrays["token_embd.weight"], state["model.embed_tokens.weight"].numpy())
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    if world_size == 1:
        assert_answers_like(model, path)
    else:
        with rank_processes(world_size) as run:
            assert_answers_like(model, path, run, world_size=world_size)


@pytest.mark.parametrize("name", ["baichuan-7b", "baichuan-13b", "baichuan2-13b"])
def test_baichuan_answers_as_its_authors_code(name, tmp_path):
    config, state = json.loads((FIXTURES / name / "config.json").read_text()), {}
    for file in (FIXTURES / name).glob("*.bin"):
        state |= torch.load(file)
    arrays = converted_weights("baichuan", config, state)
    if "13b" in name:  # only its 40 layers tell that it uses ALiBi, so it gets more, which add nothing
        zeros = {key: np.zeros_like(array) for key, array in arrays.items() if key.startswith("blk.0.")}
        for layer in range(config["num_hidden_layers"], 40):
            arrays |= {key.replace(".0.", f".{layer}."): array for key, array in zeros.items()}
        config["num_hidden_layers"] = 40
    metadata = converted_config("baichuan", config)
    metadata |= converted_pieces(FIXTURES / name / "tokenizer.model", config["vocab_size"])
    path = write_gguf(tmp_path / "model.gguf", metadata, as_float32(arrays))

    tokenizer = load_tokenizer(path)
    chat = load_chat(path, tokenizer)
    for case in cases(name):
        ids = chat.render(case["messages"]).ids if "messages" in case else tokenizer.encode(case["prompt"])
        assert ids == case["input_ids"]
    case = cases(name)[0]
    ((tokens, logprobs),) = answers(path, [case["input_ids"]], 6)
    assert tokens == case["generated_ids"][:6]
    assert logprobs == pytest.approx(case["logprobs"][:6], abs=TOLERANCE)


@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2", 46, 12), ("gemma3", 62, 12), ("gemma3", 46, 16)])
def test_only_gemmas_of_27b_scale_attention_by_the_hidden_size(name, layers, scalar, tmp_path):
    _, metadata, arrays = convert(tmp_path, name)
    for layer in range(layers):
        arrays |= {key.replace(".0.", f".{layer}."): array for key, array in arrays.items() if ".0." in key}
    path = write_gguf(tmp_path / "model.gguf", metadata | {f"{name}.block_count": layers}, as_float32(arrays))
    assert load(path).spec.attention.scale == scalar**-0.5


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_norms_get_gemmas_offset(tmp_path):
    model, metadata, arrays = convert(tmp_path, "gemma")
    path, folder = write_gguf(tmp_path / "model.gguf", metadata, as_float32(arrays)), tmp_path / "adapter"
    adapted = make_adapter(model, folder, modules_to_save=["input_layernorm", "model.norm"])
    assert_answers_like(adapted, path, adapter_id="a", lora_adapters={"a": folder})
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(path))
    assert_answers_like(adapted, locate_model(str(folder), with_base=True))


def test_quantised_gemma_computes_in_bfloat16(tmp_path):
    _, metadata, arrays = convert(tmp_path, "gemma", hidden_size=96, intermediate_size=64)
    kind = gguf.GGMLQuantizationType.Q8_0
    matrices = {name: (gguf.quantize(array, kind), kind) for name, array in arrays.items() if array.ndim == 2}
    path = write_gguf(tmp_path / "model.gguf", metadata, as_float32(arrays) | matrices)
    assert load(path).spec.stored_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mixtral", "llama.expert_used_count", None),
        ("mixtral", "llama.expert_used_count", 5),
        ("mixtral", "llama.expert_weights_scale", 2.5),
        ("qwen3moe", "qwen3moe.expert_count", None),
        ("gemma2", "gemma2.attention.sliding_window_pattern", [True]),
        ("phi3", "phi3.rope.dimension_count", 14),
        ("phi3, longrope", "phi3.rope.scaling.original_context_length", None),
    ],
)
def test_a_wrong_key_is_named(name, key, value, tmp_path):
    _, metadata, arrays = convert(tmp_path, name)
    assert key in refusal(load, write_gguf(tmp_path / "model.gguf", metadata | {key: value}, as_float32(arrays)))
