"""What DeepSeek's generations share: latent attention, routing in groups, and the names of their tensors."""

import math
from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.names import LLAMA, STACKED_EXPERTS
from tgi_backends.specs.model import AttentionSpec, LatentSpec, LayerSpec, MoeSpec, NormSpec

KEYS = {"n_routed_experts": "num_experts", "qk_rope_head_dim": "head_dim"}
SHARED_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "head_dim": 64,  # the rotated part
    "v_head_dim": 128,
    "num_experts": 0,
}
_NAMES = replace(LLAMA, interleaved=("q", "q_rotary", "q_up", "q_up_rotary", "k_up", "v_up")).but(
    q_rotary="self_attn.q_proj",
    q_down="self_attn.q_a_proj",
    q_down_norm="self_attn.q_a_layernorm",
    q_up="self_attn.q_b_proj",
    q_up_rotary="self_attn.q_b_proj",
    kv_down="self_attn.kv_a_proj_with_mqa",
    kv_down_norm="self_attn.kv_a_layernorm",
    k_up="self_attn.kv_b_proj",
    v_up="self_attn.kv_b_proj",
    correction="mlp.gate.e_score_correction_bias",
    **{f"shared_{role}": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")},
)
SPELLINGS = (_NAMES, _NAMES.but(**STACKED_EXPERTS))


def latent_attention(config: Config, interleaved: bool) -> AttentionSpec:
    rope = replace(config.rope(interleaved=interleaved), dims=config.head_dim)
    given = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")

    def magnitude(key: str, default: float) -> float:
        return 1 + 0.1 * given.number(key, default, above=-1) * math.log(max(rope.factor, 1))

    # YaRN's correction: `mscale_all_dim` sets that of all channels, and `mscale` that of the rotated ones.
    overall = magnitude("mscale_all_dim", 0)
    if rope.scaling == "yarn":
        rope = replace(rope, attention_factor=given.number("attention_factor", magnitude("mscale", 1) / overall))
    latent = LatentSpec(
        rank=config.size("kv_lora_rank"),
        rotary=rope.dims,
        value_dim=config.size("v_head_dim"),
        query_rank=config.integer("q_lora_rank", 0, least=0) or None,
        norm=NormSpec(1e-6),  # whatever `rms_norm_eps` is
    )
    head_dim = config.size("qk_nope_head_dim") + latent.rotary
    scale = overall**2 / math.sqrt(head_dim)
    return AttentionSpec(config.heads, 1, head_dim, rope, scale, biased=config.attention_biases(), latent=latent)


def routed_experts(config: Config, biased_shared: bool = False) -> MoeSpec | None:
    moe = config.experts(weight_scale=config.number("routed_scaling_factor", 1), shared_is_gated=False)
    if moe is None:
        return None
    method = config.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), "greedy")
    shared = config.integer("n_shared_experts", 0, least=0)
    moe = replace(
        moe,
        scoring=config.choice("scoring_func", ("softmax", "sigmoid"), "softmax"),
        corrected=method == "noaux_tc",
        shared=config.mlp(shared * moe.expert.size, biased=biased_shared) if shared else None,
    )
    return moe if method == "greedy" else _in_groups(config, moe)


def decoder_layers(config: Config, dense: LayerSpec, moe: MoeSpec | None) -> list[LayerSpec]:
    first, step = config.integer("first_k_dense_replace", 0, least=0), config.integer("moe_layer_freq", 1)
    return [
        replace(dense, mlp=moe) if moe and index >= first and index % step == 0 else dense for index in config.layers
    ]


def _in_groups(config: Config, moe: MoeSpec) -> MoeSpec:
    groups = config.integer("n_group", 1)
    size, rest = divmod(moe.experts, groups)
    if rest or (moe.corrected and size < 2):
        config.refuse("n_group", f"it must divide the {moe.experts} experts" + " into twos or more" * moe.corrected)
    least = math.ceil(moe.experts_per_token / size)
    return replace(moe, groups=groups, groups_kept=config.integer("topk_group", groups, least=least, most=groups))
