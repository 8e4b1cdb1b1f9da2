"""Builds the parts of a `ModelSpec` from the `config.json` keys that most families share, however they spell them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tgi_backends.architectures.parts.rope import read_rope
from tgi_backends.common.errors import Inexpressible
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import Activation, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, NormSpec
from tgi_backends.specs.positions import Rope

_MOST_LAYERS = 1024
_MOST_EXPERTS = 1024
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "relu": "relu",
}


class Config(Settings):
    """A method that builds a part of the spec passes its `**fields` on to that part's dataclass."""

    def __init__(self, settings: Settings, family: str, defaults: Mapping[str, Any]) -> None:
        super().__init__({**defaults, **settings.values}, settings.origin, settings.labels)
        self.family = family
        self.keys_read: set[str] = set()
        self._given = settings
        self._defaults = defaults
        self._stretched_positions = 0

    def has(self, key: str) -> bool:
        self.keys_read.add(key)
        return super().has(key)

    def first_of(self, *keys: str) -> str:
        """A spelling that the file uses comes before one that has a default."""
        return next(filter(self._given.has, keys), None) or next(filter(self._defaults.get, keys), keys[0])

    def size(self, *keys: str, most: int = 1 << 40) -> int:
        key = self.first_of(*keys)
        return self.integer(key, self._defaults.get(key), most=most)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def require(self, **values: Any) -> None:
        """Leave a model to transformers if it sets any of these keys to another value."""
        for key, value in values.items():
            if self.has(key) and (self.flag(key) if isinstance(value, bool) else self.values[key]) != value:
                self.refuse(key, f"our {self.family} has no such option", Inexpressible)

    @cached_property
    def hidden_size(self) -> int:
        return self.size("hidden_size", "n_embd", "n_embed")

    @cached_property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers", "n_layer", most=_MOST_LAYERS))

    @cached_property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head")

    @cached_property
    def head_dim(self) -> int:
        size = self.integer("head_dim", self.hidden_size // self.heads)
        if size % 2 or not size:
            key = "head_dim" if self.has("head_dim") else self.first_of("num_attention_heads", "n_head")
            self.refuse(key, "our kernels need heads of an even size", Inexpressible)
        return size

    @cached_property
    def positions(self) -> int:
        return self.size("max_position_embeddings", "n_positions", "model_max_length", "max_sequence_length")

    def rope(self, dims: int = 0, interleaved: bool = False, **values: Any) -> Rope:
        """`dims` is for a family that may rotate only part of a head. `values` stand in for the config's own."""
        if not dims and self.rotary_dims() != self.head_dim:
            self.refuse("partial_rotary_factor", f"our {self.family} rotates whole heads", Inexpressible)
        if dims % 2 or dims > self.head_dim:
            self.refuse(
                "partial_rotary_factor", "our kernels rotate an even number of a head's channels", Inexpressible
            )
        settings = Settings({**self.values, **values}, self.origin, self.labels)
        rope, longest = read_rope(settings, dims or self.head_dim, self.positions)
        self._stretched_positions = max(self._stretched_positions, longest)
        return replace(rope, dims=dims % self.head_dim, interleaved=interleaved)

    def rotary_dims(self) -> int:
        key = "partial_rotary_factor"
        factor = self.number(key, 1.0, most=1)
        for section in ("rope_parameters", "rope_scaling"):
            factor = self.section(section).number(key, factor, most=1)
        return max(int(self.head_dim * factor), 1)

    def rotated_layers(self) -> list[bool]:
        """For each layer, whether it has RoPE. Despite its name, `no_rope_layers` has 1 for those that do."""
        marks, interval = self.integers("no_rope_layers"), self.integer("no_rope_layer_interval", 4)
        if marks and len(marks) < len(self.layers):
            self.refuse("no_rope_layers", f"list 0 or 1 for {len(self.layers)} layers")
        return [bool(marks[index] if marks else (index + 1) % interval) for index in self.layers]

    def rms_norm(self, **fields: Any) -> NormSpec:
        return NormSpec(self.number("rms_norm_eps", self._defaults.get("rms_norm_eps", 1e-6)), **fields)

    def layer_norm(self, biased: bool = True, **fields: Any) -> NormSpec:
        eps = self.number(self.first_of("layer_norm_epsilon", "layer_norm_eps"), 1e-5)
        return NormSpec(eps, True, biased, **fields)

    def attention(self, **fields: Any) -> AttentionSpec:
        """With RoPE, unless `positions` is given."""
        kv_heads = fields.pop("kv_heads", None) or self.integer("num_key_value_heads", self.heads)
        if self.heads % kv_heads:
            self.refuse("num_key_value_heads", f"it must divide the {self.heads} attention heads")
        usual: dict[str, Any] = {"kv_heads": kv_heads, "head_dim": self.head_dim, "scale": self.head_dim**-0.5}
        positions = fields.pop("positions") if "positions" in fields else self.rope()
        return AttentionSpec(self.heads, positions=positions, **(usual | fields))

    def attention_biases(self) -> str:
        return "qkvo" if self.flag("attention_bias") else ""

    def activation(self, key: str = "hidden_act") -> Activation:
        name = self.word(key, self._defaults.get(key, "silu"))
        if name not in _ACTIVATIONS:
            self.refuse(key, f"our kernels compute only {', '.join(_ACTIVATIONS)}", Inexpressible)
        return _ACTIVATIONS[name]

    def mlp(self, size: int | None = None, activation_key: str = "hidden_act", **fields: Any) -> MlpSpec:
        return MlpSpec(size or self.size("intermediate_size"), self.activation(activation_key), **fields)

    def plain_mlp(self, size_key: str, activation_key: str = "hidden_act", biased: bool = True) -> MlpSpec:
        """One with no gate, which is four times as wide as the model unless the config says otherwise."""
        return self.mlp(self.integer(size_key, 4 * self.hidden_size), activation_key, gated=False, biased=biased)

    def required_experts(self, **fields: Any) -> MoeSpec:
        key = self.first_of("num_experts", "num_local_experts")
        return self.experts(**fields) or self.refuse(key, "set it to at least 1")

    def experts(self, **fields: Any) -> MoeSpec | None:
        """None if the config asks for no experts."""
        key = self.first_of("num_experts", "num_local_experts")
        count = self.integer(key, self._defaults.get(key), least=0, most=_MOST_EXPERTS)
        if not count:
            return None
        per_token = self.size("num_experts_per_tok")
        if per_token > count:
            self.refuse("num_experts_per_tok", f"set it to at most the number of experts, {count}")
        has_own_size = self.has("moe_intermediate_size") or "moe_intermediate_size" in self._defaults
        expert = self.mlp(self.size("moe_intermediate_size") if has_own_size else None)
        if expert.activation != "silu":
            self.refuse("hidden_act", "our kernels compute experts only with silu", Inexpressible)
        fields.setdefault("normalise_top_k", self.flag("norm_topk_prob"))
        return MoeSpec(count, per_token, fields.pop("expert", expert), **fields)

    def sparse_layers(self, layers: Iterable[LayerSpec], moe: MoeSpec | None) -> list[LayerSpec]:
        """Put experts in every `decoder_sparse_step`-th layer, but for the `mlp_only_layers`."""
        step, dense = self.integer("decoder_sparse_step", 1), self.integers("mlp_only_layers")
        return [
            replace(layer, mlp=moe) if moe and (index + 1) % step == 0 and index not in dense else layer
            for index, layer in enumerate(layers)
        ]

    def windowed_layers(self, layer: LayerSpec, slides: Callable[[int], bool] = lambda _: True) -> list[LayerSpec]:
        """Apply `sliding_window` to the layers that `layer_types` marks, or else to those for which `slides` holds."""
        sliding = layer.with_attention(window=self.optional_integer("sliding_window"))
        kinds = self.items("layer_types")
        if not kinds:
            return [sliding if slides(index) else layer for index in self.layers]
        if len(kinds) != len(self.layers) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            self.refuse("layer_types", f"list full_attention or sliding_attention for {len(self.layers)} layers")
        return [sliding if kind == "sliding_attention" else layer for kind in kinds]

    def optionally_windowed_layers(self, layer: LayerSpec, first: int) -> list[LayerSpec]:
        """Qwen's configs carry a window that counts only if it is switched on, and then from layer `first`."""
        if not self.flag("use_sliding_window"):
            return [layer] * len(self.layers)
        return self.windowed_layers(layer, lambda index: index >= first)

    def model(self, layers: LayerSpec | Iterable[LayerSpec], **fields: Any) -> ModelSpec:
        """A single `LayerSpec` is repeated for every layer."""
        every = (layers,) * len(self.layers) if isinstance(layers, LayerSpec) else tuple(layers)
        usual: dict[str, Any] = {
            "vocab_size": self.size("vocab_size"),
            "max_positions": max(self.positions, self._stretched_positions),
            "final_norm": every[-1].norm,
            "tied_head": self.flag("tie_word_embeddings", self._defaults.get("tie_word_embeddings", False)),
        }
        if fields.get("head_biased") and usual["tied_head"]:
            self.refuse("tie_word_embeddings", "our tied heads have no bias", Inexpressible)
        return ModelSpec(self.family, self.hidden_size, layers=every, **(usual | fields))
