"""The pieces that families are composed from: the usual config keys, and the usual groups of tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from tgi_backends.architectures.rope import read_rope
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig, MoeConfig
from tgi_backends.specs.weights import Axis, Weights, WeightSpec

_MOST_LAYERS = 1024
_MOST_EXPERTS = 1024
PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


@dataclass(frozen=True)
class Family:
    class_prefix: str  # of its names in `architectures`
    configure: Callable[[Settings], ModelConfig]
    # Given the stored tensors' names, which may settle how weights are spelled but never what is computed.
    weights: Callable[[ModelConfig, Settings, Collection[str]], Weights]


def decoder_config(settings: Settings, family: str, *, positions: int, eps: float = 1e-6) -> ModelConfig:
    """Read the keys that all families share. `positions` and `eps` are this family's defaults."""
    settings.choice("hidden_act", ("silu", "swish"))
    hidden_size = settings.integer(settings.first_of("hidden_size", "n_embd", "n_embed"))
    heads_key = settings.first_of("num_attention_heads", "n_head")
    heads = settings.integer(heads_key)
    kv_heads = settings.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_dim = settings.integer("head_dim", hidden_size // heads)
    if head_dim % 2 or not head_dim:
        settings.refuse("head_dim" if settings.has("head_dim") else heads_key, "each head must have an even size")
    length_key = settings.first_of("max_position_embeddings", "model_max_length", "max_sequence_length")
    rope, max_positions = read_rope(settings, head_dim, settings.integer(length_key, positions))
    return ModelConfig(
        family=family,
        variant="",
        hidden_size=hidden_size,
        layers=settings.integer(settings.first_of("num_hidden_layers", "n_layer"), most=_MOST_LAYERS),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=settings.integer("intermediate_size"),
        vocab_size=settings.integer("vocab_size"),
        max_positions=max_positions,
        norm_eps=settings.number("rms_norm_eps", eps),
        stored_dtype="float16",  # until the tensors say otherwise
        rope=rope,
        tied_head=settings.flag("tie_word_embeddings"),
    )


def with_windows(config: ModelConfig, settings: Settings, first_layer: int = 0) -> ModelConfig:
    """Apply `sliding_window` to the layers that `layer_types` marks, or else to those from `first_layer` on."""
    window = settings.optional_integer("sliding_window")
    sliding = [layer >= first_layer for layer in range(config.layers)]
    if kinds := settings.items("layer_types"):
        if len(kinds) != config.layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            settings.refuse("layer_types", f"list full_attention or sliding_attention for {config.layers} layers")
        sliding = [kind == "sliding_attention" for kind in kinds]
    if window is None or not any(sliding):
        return config
    return replace(config, windows=tuple(window if slides else None for slides in sliding))


def with_optional_windows(config: ModelConfig, settings: Settings, first_layer: int) -> ModelConfig:
    """Qwen's configs carry a window that counts only if it is switched on."""
    if not settings.flag("use_sliding_window"):
        return config
    return with_windows(config, settings.with_defaults(sliding_window=4096), first_layer)


def moe_config(settings: Settings, layers: int, *, experts: int, top_k: int, expert_size: int) -> MoeConfig | None:
    """Read which layers are sparse, and how. The keywords are this family's defaults."""
    count = settings.integer(
        settings.first_of("num_experts", "num_local_experts"), experts, least=0, most=_MOST_EXPERTS
    )
    step = settings.integer("decoder_sparse_step", 1)
    sparse = frozenset(range(step - 1, layers, step)) - frozenset(settings.integers("mlp_only_layers"))
    if not count or not sparse:
        return None
    per_token = settings.integer("num_experts_per_tok", top_k)
    if per_token > count:
        settings.refuse("num_experts_per_tok", f"set it to at most the number of experts, {count}")
    size = settings.integer("moe_intermediate_size", expert_size)
    return MoeConfig(sparse, count, per_token, size, normalise_top_k=settings.flag("norm_topk_prob"))


def is_sparse(config: ModelConfig, layer: int) -> bool:
    return config.moe is not None and layer in config.moe.sparse_layers


def decoder(config: ModelConfig, layer_weights: Callable[[int], Weights]) -> Weights:
    """The whole model, given each layer's attention and MLP with names relative to the layer."""
    table = (config.vocab_size, config.hidden_size)
    vector = (config.hidden_size,)
    weights = {"embed": WeightSpec("model.embed_tokens.weight", table, rows_by="vocab")}
    for layer in range(config.layers):
        own = {
            "attention_norm": WeightSpec("input_layernorm.weight", vector),
            "mlp_norm": WeightSpec("post_attention_layernorm.weight", vector),
            **layer_weights(layer),
        }
        for role, spec in own.items():
            weights[f"layers.{layer}.{role}"] = replace(spec, name=f"model.layers.{layer}.{spec.name}")
    weights["norm"] = WeightSpec("model.norm.weight", vector)
    weights["head"] = WeightSpec("lm_head.weight", table, rows_by="vocab")
    return weights


def attention(config: ModelConfig, biased: Iterable[str] = ()) -> Weights:
    query, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    weights = {
        "q": WeightSpec("self_attn.q_proj.weight", (query, config.hidden_size), rows_by="heads"),
        "k": WeightSpec("self_attn.k_proj.weight", (kv, config.hidden_size), rows_by="kv_heads"),
        "v": WeightSpec("self_attn.v_proj.weight", (kv, config.hidden_size), rows_by="kv_heads"),
        "o": WeightSpec("self_attn.o_proj.weight", (config.hidden_size, query), columns_by="heads"),
    }
    return with_biases(weights, biased)


def head_norms(config: ModelConfig) -> Weights:
    return {role: WeightSpec(f"self_attn.{role}.weight", (config.head_dim,)) for role in ("q_norm", "k_norm")}


def mlp(config: ModelConfig, biased: bool = False) -> Weights:
    weights = gated_mlp(config, "", "mlp.", config.intermediate_size, "mlp")
    return with_biases(weights, PROJECTIONS if biased else ())


def gated_mlp(
    config: ModelConfig, role: str, prefix: str, width: int, axis: Axis, names: Mapping[str, str] = PROJECTIONS
) -> Weights:
    return {
        f"{role}gate": WeightSpec(f"{prefix}{names['gate']}.weight", (width, config.hidden_size), rows_by=axis),
        f"{role}up": WeightSpec(f"{prefix}{names['up']}.weight", (width, config.hidden_size), rows_by=axis),
        f"{role}down": WeightSpec(f"{prefix}{names['down']}.weight", (config.hidden_size, width), columns_by=axis),
    }


def experts(
    config: ModelConfig, stored: Collection[str], prefix: str = "mlp.", names: Mapping[str, str] = PROJECTIONS
) -> Weights:
    """A router and its experts: one tensor each, or stacked as transformers 5 holds them."""
    assert config.moe
    count, width, hidden = config.moe.experts, config.moe.expert_size, config.hidden_size
    first = f"layers.{min(config.moe.sparse_layers)}.{prefix}experts.gate_up_proj"
    stacked = first in stored or f"model.{first}" in stored
    weights = {"router": WeightSpec(f"{prefix}gate.weight", (count, hidden))}
    for expert in range(count):
        role = f"experts.{expert}."
        own = gated_mlp(config, role, prefix + role, width, "expert", names)
        if stacked:
            gate_up, down = f"{prefix}experts.gate_up_proj", f"{prefix}experts.down_proj"
            places = (
                (gate_up, (count, 2 * width, hidden), 2 * expert * width),
                (gate_up, (count, 2 * width, hidden), (2 * expert + 1) * width),
                (down, (count, hidden, width), expert * hidden),
            )
            own = {key: packed(spec, *place) for (key, spec), place in zip(own.items(), places, strict=True)}
        weights |= own
    return weights


def packed(spec: WeightSpec, name: str, shape: tuple[int, ...], first_row: int) -> WeightSpec:
    """The same weight, stored as some rows of a larger tensor."""
    return replace(spec, name=name, packed_shape=shape, first_row=first_row)


def with_biases(weights: Weights, roles: Iterable[str]) -> Weights:
    def bias(spec: WeightSpec) -> WeightSpec:
        return replace(spec, name=spec.name.removesuffix("weight") + "bias", shape=spec.shape[:1], columns_by=None)

    return weights | {f"{role}.bias": bias(weights[role]) for role in roles}
