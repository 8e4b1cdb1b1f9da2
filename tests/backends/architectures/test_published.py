"""The keys and tensor names that published checkpoints really use, old spellings included."""

import json
from operator import attrgetter

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.backends.checkpoints.folders import load, refusal, values
from tgi_backends.architectures.parts.names import best_match
from tgi_backends.architectures.registry import FAMILIES, describe
from tgi_backends.common.errors import Inexpressible
from tgi_backends.common.settings import Settings
from tgi_backends.specs.positions import Alibi, Learned, Rope


def config(model_type, architecture, **keys):
    return {"model_type": model_type, "architectures": [architecture], **keys}


def usual(hidden, mlp, layers, heads, vocab):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    return dict(zip(keys, (hidden, mlp, layers, heads, vocab), strict=True))


def gpt(hidden, layers, heads, vocab, positions=2048):
    return {"n_embd": hidden, "n_layer": layers, "n_head": heads, "vocab_size": vocab, "n_positions": positions}


def mosaic(hidden, layers, heads, vocab):
    return {"d_model": hidden, "n_layers": layers, "n_heads": heads, "vocab_size": vocab}


def spec_of(keys):
    return describe(Settings(keys, "config.json"))


GEMMA = config("gemma", "GemmaForCausalLM", **usual(2048, 16384, 18, 8, 256000), num_key_value_heads=1)
GEMMA3 = config("gemma3", "Gemma3ForConditionalGeneration", vision_config={"hidden_size": 1152}) | {
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
}
PHI_MSFT = config("phi-msft", "PhiForCausalLM", **gpt(2560, 32, 32, 51200), rotary_dim=32, n_inner=None, n_head_kv=None)
SANTACODER = config("gpt2", "GPT2LMHeadCustomModel", **gpt(2048, 24, 16, 49280), attention_head_type="multiquery")
STARCODER = config("gpt_bigcode", "GPTBigCodeForCausalLM", **gpt(6144, 40, 48, 49152, 8192), activation_function="gelu")
STARCODER2 = config("starcoder2", "Starcoder2ForCausalLM", **usual(6144, 24576, 40, 48, 49152), num_key_value_heads=4)
GPTJ = config("gptj", "GPTJForCausalLM", **gpt(4096, 28, 16, 50400), rotary_dim=64, n_inner=None)
NEOX = config("gpt_neox", "GPTNeoXForCausalLM", **usual(6144, 24576, 44, 64, 50432), rotary_pct=0.25)
FALCON_7B = config("RefinedWebModel", "RWForCausalLM", hidden_size=4544, n_layer=32, n_head=71, vocab_size=65024)
FALCON_40B = FALCON_7B | {"model_type": "RefinedWeb", "hidden_size": 8192, "n_layer": 60, "n_head": 128, "n_head_kv": 8}
BLOOM = config("bloom", "BloomForCausalLM", n_embed=14336, n_layer=70, num_attention_heads=112, vocab_size=250880)
MPT = config("mpt", "MPTForCausalLM", **mosaic(4096, 32, 32, 50432), learned_pos_emb=True, logit_scale=None)
MPT_ATTENTION = {"alibi": True, "attn_type": "multihead_attention", "clip_qkv": None, "softmax_scale": None}
DBRX = config("dbrx", "DbrxForCausalLM", **mosaic(6144, 40, 48, 100352), max_seq_len=32768) | {
    "attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000, "model_type": ""},
    "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4, "model_type": ""},
}
OPT = config("opt", "OPTForCausalLM", **usual(768, None, 12, 12, 50272), ffn_dim=3072, word_embed_proj_dim=768)


def mpt(**attention):
    return MPT | {"attn_config": MPT_ATTENTION | attention}


def llama4(**text):
    return config("llama4", "Llama4ForConditionalGeneration", text_config={"no_rope_layers": [], **text})


# A field of the last layer, of its attention, or else of the model.
SPECS = {
    "Gemma 2B": (GEMMA | {"hidden_act": "gelu"}, {"mlp.activation": "gelu_tanh", "tied_head": True}),
    "Gemma, saved again": (GEMMA | {"hidden_act": "gelu", "hidden_activation": None}, {"mlp.activation": "gelu_tanh"}),
    "Gemma 3 4B": (
        GEMMA3,
        {"heads": 8, "kv_heads": 4, "head_dim": 256, "vocab_size": 262208, "max_positions": 131072, "window": 1024}
        | {"ropes": [Rope(1e4), Rope(1e6, "linear", 8, 131072)]},
    ),
    "phi-msft": (PHI_MSFT, {"family": "phi", "positions": Rope(dims=32), "kv_heads": 32, "mlp.size": 10240}),
    "SantaCoder": (SANTACODER, {"family": "gpt_bigcode", "kv_heads": 1}),
    "StarCoder": (STARCODER | {"max_sequence_length": None}, {"mlp.activation": "gelu", "positions": Learned(8192)}),
    "StarCoder with a shorter limit": (STARCODER | {"max_sequence_length": 1024}, {"positions": Learned(8192)}),
    "StarCoder 2": (STARCODER2 | {"norm_epsilon": 1e-6, "layer_norm_epsilon": 1e-5}, {"norm.eps": 1e-6}),
    "GPT-J": (GPTJ, {"positions": Rope(dims=64, interleaved=True), "head_biased": True, "tied_head": False}),
    "GPT-NeoX-20B": (NEOX | {"rotary_emb_base": 10000}, {"positions": Rope(dims=24), "parallel": True}),
    "NeoX in sequence": (NEOX | {"rotary_pct": 1.0, "use_parallel_residual": False}, {"positions": Rope()}),
    "Falcon 7B": (FALCON_7B | {"multi_query": True}, {"kv_heads": 1, "one_norm": True, "mlp.size": 18176}),
    "Falcon 40B": (FALCON_40B, {"kv_heads": 8, "parallel": True, "one_norm": False}),
    "BLOOM": (BLOOM, {"hidden_size": 14336, "kv_heads": 112, "positions": Alibi(), "max_positions": 2048}),
    "BLOOM without its head": (BLOOM | {"architectures": ["BloomModel"]}, {"task": "generate"}),
    "MPT 7B": (mpt(), {"positions": Alibi(8), "clip": None, "biased": "", "mlp.size": 16384, "logit_scale": 1}),
    "MPT with steeper slopes": (mpt(alibi_bias_max=16, clip_qkv=6), {"positions": Alibi(16), "clip": 6}),
    "MPT with no clip": (mpt(clip_qkv=0), {"clip": None}),
    "MPT with groups": (mpt(attn_type="grouped_query_attention", kv_n_heads=8), {"kv_heads": 8}),
    "MPT with unused groups": (mpt(kv_n_heads=8), {"kv_heads": 32}),
    "MPT with a table": (mpt(alibi=False), {"positions": Learned(2048)}),
    "MPT with no positions": (mpt(alibi=False) | {"learned_pos_emb": False}, {"positions": None}),
    "MPT with its own sizes": (
        mpt() | {"norm_eps": 1e-6, "ffn_config": {"ffn_type": "mptmlp", "ffn_hidden_size": 9000}},
        {"norm.eps": 1e-6, "mlp.size": 9000},
    ),
    "OPT": (OPT, {"positions": Learned(2050, 2), "mlp.activation": "relu", "tied_head": True}),
    "DBRX": (DBRX, {"positions": Rope(5e5), "clip": 8, "mlp.normalise_top_k": True, "mlp.expert.activation": "silu"}),
    "Llama 4 Scout": (llama4(), {"heads": 40, "vocab_size": 202048, "positions": None, "mlp.experts": 16}),
}


@pytest.mark.parametrize("name", SPECS)
def test_configs(name):
    keys, expected = SPECS[name]
    spec = spec_of(keys)
    places = (spec.layers[-1], spec.layers[-1].attention, spec)
    for path, value in expected.items():
        place = next(each for each in places if hasattr(each, path.partition(".")[0]))
        assert attrgetter(path)(place) == value, path


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (PHI_MSFT | {"num_local_experts": 4}, "num_local_experts"),  # Phixtral
        (PHI_MSFT | {"model_type": "mixformer-sequential"}, "model_type"),
        (SANTACODER | {"attention_head_type": "multihead"}, "attention_head_type"),
        (STARCODER2 | {"mlp_type": "gated"}, "mlp_type"),
        (OPT | {"do_layer_norm_before": False}, "do_layer_norm_before"),  # OPT-350M
        (mpt(qk_ln=True), "attn_config.qk_ln"),
        (mpt(attn_logit_softcapping=30), "attn_config.attn_logit_softcapping"),
        (mpt() | {"ffn_config": {"ffn_act_fn": {"name": "silu"}}}, "ffn_config.ffn_act_fn"),
    ],
)
def test_other_variants_are_left_to_transformers(keys, named):
    with pytest.raises(Inexpressible, match=f"^{named} "):
        spec_of(keys)


def test_maverick_stacks_its_experts_unless_it_is_quantised():
    spec = spec_of(llama4(num_hidden_layers=2, interleave_moe_layer_step=2, num_local_experts=2))
    dense, sparse = (f"language_model.model.layers.{index}.feed_forward." for index in range(2))
    for experts in ("experts.gate_up_proj", "experts.1.up_proj.weight"):
        names = {
            "layers.0.up": f"{dense}up_proj.weight",
            "layers.1.router": f"{sparse}router.weight",
            "layers.1.shared.up": f"{sparse}shared_expert.up_proj.weight",
            "layers.1.experts.1.up": sparse + experts,
            "head": "language_model.lm_head.weight",
        }
        _, weights = best_match(FAMILIES[spec.family].spellings, spec, set(names.values()))
        assert {role: weights[role].name for role in names} == names


def random_tensors(biased=(), **shapes):
    """`biased` are modules with a weight and a bias. In a keyword, two underscores stand for a dot."""
    shapes = {name.replace("__", "."): shape for name, shape in shapes.items()}
    for module, shape in dict(biased).items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def saved(folder, keys, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(keys))
    save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_same_model(first, second):
    """For a layout that transformers cannot read, against one that the tests of the families compare with it."""
    first, second = load(first), load(second)
    assert (first.spec, first.weights.keys()) == (second.spec, second.weights.keys())
    for role in first.weights:
        assert values(first, role).equal(values(second, role)), role


def starcoder_tensors():
    layer = {"ln_1": (8,), "ln_2": (8,), "attn.c_attn": (16, 8), "attn.c_proj": (8, 8)}
    layer |= {"mlp.c_fc": (32, 8), "mlp.c_proj": (8, 32)}
    modules = {f"transformer.h.0.{name}": shape for name, shape in layer.items()} | {"transformer.ln_f": (8,)}
    return random_tensors(modules, transformer__wte__weight=(11, 8), transformer__wpe__weight=(16, 8))


def test_santacoder_is_starcoder_transposed_with_its_queries_apart(tmp_path):
    tensors, own = starcoder_tensors(), {}
    for name, tensor in tensors.items():
        if "c_attn" in name:
            own |= {name.replace("c_attn", "q_attn"): tensor[:8].T, name.replace("c_attn", "kv_attn"): tensor[8:].T}
        else:
            own[name] = tensor.T if ".h." in name else tensor
    sizes = gpt(8, 1, 2, 11, 16) | {"activation_function": "gelu_fast"}
    assert_same_model(saved(tmp_path / "a", STARCODER | sizes, tensors), saved(tmp_path / "b", SANTACODER | sizes, own))


def test_stored_masks_and_angles_are_passed_over_but_a_stray_bias_is_not(tmp_path):
    buffers = ("bias", "h.0.attn.bias", "h.0.attn.masked_bias", "h.0.attn.embed_positions", "h.0.attn.rotary.inv_freq")
    keys, tensors = STARCODER | gpt(8, 1, 2, 11, 16), starcoder_tensors()
    tensors |= {f"transformer.{name}": np.ones((4, 4), np.uint8) for name in buffers}
    assert load(saved(tmp_path / "a", keys, tensors)).tensors.keys() == starcoder_tensors().keys()
    stray = {"transformer.h.0.attn.q_attn.bias": np.ones(8, np.float32)}
    assert "q_attn.bias" in refusal(load, saved(tmp_path / "b", keys, tensors | stray))


def test_phi_msft_is_phi_under_other_names(tmp_path):
    layer = {"ln": (8,), "mixer.Wqkv": (24, 8), "mixer.out_proj": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    modules = {f"transformer.h.0.{name}": shape for name, shape in layer.items()}
    old = random_tensors(
        modules | {"lm_head.ln": (8,), "lm_head.linear": (11, 8)}, transformer__embd__wte__weight=(11, 8)
    )
    renames = {"transformer.embd.wte": "model.embed_tokens", "lm_head.ln": "model.final_layernorm", ".linear": ""}
    renames |= {"transformer.h": "model.layers", ".ln.": ".input_layernorm.", "mixer.out_proj": "self_attn.dense"}
    new = {}
    for name, tensor in old.items():
        for before, after in renames.items():
            name = name.replace(before, after)
        parts = zip("qkv", np.split(tensor, 3), strict=True) if "Wqkv" in name else [("", tensor)]
        new |= {name.replace("mixer.Wqkv", f"self_attn.{role}_proj"): part for role, part in parts}
    assert_same_model(
        saved(
            tmp_path / "a", config("phi", "PhiForCausalLM", **usual(8, 32, 1, 1, 11), partial_rotary_factor=0.25), new
        ),
        saved(tmp_path / "b", PHI_MSFT | gpt(8, 1, 1, 11) | {"rotary_dim": 2}, old),
    )


@pytest.mark.parametrize(
    ("model_type", "experts", "splits_qkv"),
    [("dbrx", "mlp", False), ("dbrx_converted", "mlp", True), ("dbrx", "mlp_experts", False)],
)
def test_dbrx_with_a_matrix_for_each_expert(model_type, experts, splits_qkv, tmp_path):
    layer = {"norm_1": (8,), "norm_2": (8,), "attn.Wqkv": (16, 8), "attn.out_proj": (8, 8)}
    layer = {f"norm_attn_norm.{name}.weight": shape for name, shape in layer.items()}
    layer |= {"ffn.router.layer.weight": (3, 8), **{f"ffn.experts.mlp.{name}": (18, 8) for name in ("w1", "v1", "w2")}}
    ends = {"transformer.wte.weight": (11, 8), "transformer.norm_f.weight": (8,), "lm_head.weight": (11, 8)}
    tall, split = random_tensors(**ends, **{f"transformer.blocks.0.{name}": each for name, each in layer.items()}), {}
    for name, tensor in tall.items():
        start, is_expert, matrix = name.partition(".mlp.")
        if is_expert:
            for number, part in enumerate(np.split(tensor, 3)):
                split[f"{start}.{experts}.{number}.{matrix}.weight"] = part.T if matrix == "w2" else part
        elif splits_qkv and "Wqkv" in name:
            parts = zip("qkv", np.split(tensor, [8, 12]), strict=True)
            split |= {name.replace("Wqkv", f"{role}_proj"): part for role, part in parts}
        else:
            split[name] = tensor
    keys = DBRX | mosaic(8, 1, 2, 11) | {"attn_config": {"kv_n_heads": 1}}
    keys["ffn_config"] = {"ffn_hidden_size": 6, "moe_num_experts": 3, "moe_top_k": 2}
    assert_same_model(
        saved(tmp_path / "a", keys, tall), saved(tmp_path / "b", keys | {"model_type": model_type}, split)
    )
