"""Each family's config and tensors, against the models that transformers builds and saves."""

import pytest
import torch
import transformers

from tests.backends.checkpoints.folders import ABSENT, FIXTURES, copy_fixture, edit_json, load, refusal, values
from tgi_backends.planning.shares import share_of

SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 101,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 14}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 4},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 3},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": {"head_dim": 16},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 22, "mlp_only_layers": [1]},
    "qwen3_moe": {**EXPERTS, "decoder_sparse_step": 2, "norm_topk_prob": True},
}


def build(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.detach().normal_()
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def by_role(model):
    """Every parameter under the role that it plays in transformers' forward pass."""
    modules = {"embed": model.model.embed_tokens, "norm": model.model.norm, "head": model.lm_head}
    weights = {}
    for number, layer in enumerate(model.model.layers):
        own = {"attention_norm": layer.input_layernorm, "mlp_norm": layer.post_attention_layernorm}
        own |= {name.removesuffix("_proj"): module for name, module in layer.self_attn.named_children()}
        dense, prefix = layer.mlp, ""
        if hasattr(layer.mlp, "experts"):
            own |= {"router": layer.mlp.gate, "shared.router": getattr(layer.mlp, "shared_expert_gate", None)}
            dense, prefix = getattr(layer.mlp, "shared_expert", None), "shared."
            for expert, gate_up in enumerate(layer.mlp.experts.gate_up_proj):
                parts = (*gate_up.chunk(2), layer.mlp.experts.down_proj[expert])
                for name, part in zip(("gate", "up", "down"), parts, strict=True):
                    weights[f"layers.{number}.experts.{expert}.{name}"] = part
        own |= {prefix + name: getattr(dense, f"{name}_proj", None) for name in ("gate", "up", "down")}
        modules |= {f"layers.{number}.{role}": module for role, module in own.items() if module is not None}
    for role, module in modules.items():
        weights[role] = module.weight
        if getattr(module, "bias", None) is not None:
            weights[f"{role}.bias"] = module.bias
    return {role: weight.detach().reshape(len(weight), -1) for role, weight in weights.items()}


@pytest.mark.parametrize("model_type", MODELS)
def test_saved_and_in_memory_models_give_every_parameter_its_role(model_type, tmp_path):
    model = build(model_type, tmp_path)
    expected = by_role(model)
    assert sum(weight.numel() for weight in expected.values()) == model.num_parameters()
    for checkpoint in (load(tmp_path), load(tmp_path, weight_dict=model.state_dict())):
        assert checkpoint.weights.keys() == expected.keys()
        for role, weight in expected.items():
            assert torch.equal(values(checkpoint, role), weight), role

    config, attention = checkpoint.config, model.model.layers[0].self_attn
    assert (config.head_dim, config.norm_eps) == (attention.head_dim, model.model.norm.variance_epsilon)
    assert config.rope.theta == model.config.rope_parameters["rope_theta"]
    assert config.windows == {"mistral": (5, 5, 5), "qwen2": (None, None, 7)}.get(model_type, ())
    if config.moe:
        assert config.moe.normalise_top_k == (model_type != "qwen2_moe")


@pytest.mark.parametrize("model_type", MODELS)
def test_absent_keys_take_the_defaults_of_transformers(model_type, tmp_path):
    reference = build(model_type, tmp_path).config.__class__()
    optional = ("rms_norm_eps", "rope_parameters", "max_position_embeddings", "tie_word_embeddings", "dtype")
    edit_json(tmp_path / "config.json", **dict.fromkeys((*optional, "hidden_act", "architectures"), ABSENT))
    config = load(tmp_path).config
    assert (config.norm_eps, config.max_positions) == (reference.rms_norm_eps, reference.max_position_embeddings)
    assert config.rope.theta == reference.rope_parameters["rope_theta"]


@pytest.mark.parametrize("world_size", range(1, 7))
@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
def test_ranks_share_each_weight_out_exactly(model_type, world_size, tmp_path):
    expected = by_role(build(model_type, tmp_path))
    checkpoint = load(tmp_path)
    size = checkpoint.config.head_dim
    for role, weight in expected.items():
        parts = [values(checkpoint, role, rank, world_size) for rank in range(world_size)]
        name = role.removesuffix(".bias").rpartition(".")[2]
        if name in ("k", "v"):
            for rank, part in enumerate(parts):
                read = sorted({head // 3 for head in share_of(checkpoint, rank, world_size).heads})
                assert torch.equal(part, torch.cat([weight.split(size)[head] for head in read]))
        elif name in ("embed", "head", "q", "gate", "up"):
            assert torch.equal(torch.cat(parts), weight) and all(map(len, parts))
        elif name in ("o", "down") and not role.endswith(".bias"):
            assert torch.equal(torch.cat(parts, dim=1), weight)
        else:
            assert all(torch.equal(part, weight) for part in parts)


def test_more_shards_than_heads_are_refused():
    assert "--num-shard to 8 or fewer" in refusal(share_of, load(FIXTURES / "llama3-tied"), 0, 9)


def test_baichuan_cuts_w_pack_in_three_before_sharding():
    stored = torch.load(FIXTURES / "baichuan-7b" / "pytorch_model.bin")["model.layers.1.self_attn.W_pack.weight"]
    checkpoint = load(FIXTURES / "baichuan-7b")
    for role, whole in zip("qkv", stored.chunk(3), strict=True):
        assert torch.equal(values(checkpoint, f"layers.1.{role}", 1, 2), whole.chunk(2)[1])


def test_dense_layers_of_qwen2_moe_skip_their_experts_but_need_their_own_tensors(tmp_path):
    assert load(FIXTURES / "qwen2-moe").config.moe.sparse_layers == {1, 5}
    folder = copy_fixture("qwen2-moe", tmp_path, mlp_only_layers=[1, 3])
    assert "model.layers.1.mlp.gate_proj.weight" in refusal(load, folder)


def test_embedding_models_have_no_head_and_need_no_prefix(tmp_path):
    checkpoint = load(FIXTURES / "mistral-embedding")
    assert (checkpoint.config.task, checkpoint.config.windows) == ("embed", (24, 24, 24))
    assert "head" not in checkpoint.weights
    extra = {"model.vision_tower.x": torch.zeros(1), "multi_modal_projector.y": torch.zeros(1)}
    model = build("llama", tmp_path)
    edit_json(tmp_path / "config.json", architectures=["LlamaEmbeddingModel"])
    assert "head" not in load(tmp_path, weight_dict=extra | model.state_dict()).weights


def test_sentence_transformers_pooling_decides_the_task(tmp_path):
    folder = copy_fixture("llama3-tied", tmp_path)
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False)
    assert load(folder).config.task == "embed"
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode_mean_tokens=True)
    assert "pooling_mode_mean_tokens" in refusal(load, folder)
