"""Where a checkpoint keeps each weight of a spec."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.roles import end_weights, layer_weights, stack_weights
from tgi_backends.specs.weights import Weights

_PARAMETERS = ("sinks", "correction", "attention_gate", "mlp_gate")  # roles that are named in full, with no ".weight"
# Causal masks and tables of angles, which old releases of transformers saved with the weights.
_BUFFERS = r"\b((attn|attention|transformer)\.bias|masked_bias|causal_mask|inv_freq|position_ids|embed_positions)$"


@dataclass(frozen=True)
class Names:
    """Maps each role, our name for a weight, to its module in the checkpoint, as "q" to "self_attn.q_proj".

    A layer's modules are relative to that layer. Roles that share a module are stacked in one tensor, in the order of
    `specs/roles.py`. That goes for experts too, unless their module has `{}` for the expert's number.
    """

    modules: Mapping[str, str]
    transposed: Collection[str] = ()  # roles that are stored as `[in, out]`
    unused: str = _BUFFERS  # matches the names of stored tensors that the model's own code does not read either
    # Roles that take turns in their stack: q, k and v by KV head, and the gate and up of experts by row.
    interleaved: Collection[str] = ()
    reshaped: Collection[str] = ()  # roles whose stacked experts are stored as one tall matrix
    encoder: "Names | None" = None
    cross: Mapping[str, str] = field(default_factory=dict)  # what differs in layers whose attention is cross-attention
    continued: Mapping[str, str] = field(default_factory=dict)  # a tensor's last rows may be stored as another

    def but(self, **modules: str) -> "Names":
        return replace(self, modules={**self.modules, **modules})

    def locate(self, spec: ModelSpec) -> Weights:
        weights = self._named(end_weights(spec), "", 1)
        weights |= self._locate_layers(spec.layers, spec.hidden_size)
        if spec.encoder and self.encoder:
            own = self.encoder._named(stack_weights(spec, spec.encoder.layers[0].attention), "", 1)
            own |= self.encoder._locate_layers(spec.encoder.layers, spec.hidden_size)
            weights |= {f"encoder.{role}": weight for role, weight in own.items()}
        return weights | spec.cache_policy.own_weights(weights)

    def _locate_layers(self, layers: Iterable[LayerSpec], hidden_size: int) -> Weights:
        weights: Weights = {}
        numbers: dict[str, Iterator[int]] = defaultdict(count)  # each of a checkpoint's lists of layers counts alone
        for index, layer in enumerate(layers):
            names = self.but(**self.cross) if layer.attention.memory_size else self
            prefix = f"{names.modules['layers']}.{next(numbers[names.modules['layers']])}."
            kv_heads = layer.attention.heads if layer.attention.latent else layer.attention.kv_heads  # as stored
            own = names._named(layer_weights(layer, hidden_size), prefix, kv_heads)
            weights |= {f"layers.{index}.{role}": weight for role, weight in own.items()}
        return weights

    def without_base(self) -> "Names":
        """As a model without a head saves itself: "layers.0" in place of "model.layers.0"."""
        base = self.modules["layers"].partition(".")[0] + "."
        return self.but(**{role: module.removeprefix(base) for role, module in self.modules.items()})

    def moved(self, base: str, head: str) -> "Names":
        """With `base` in place of the "model" of "model.layers"."""
        ends = {role: f"{base}.{self.modules[role].partition('.')[2]}" for role in ("embed", "layers", "norm")}
        return self.but(**ends, head=head)

    def inside_vision_model(self) -> tuple["Names", "Names"]:
        """As transformers 4 and 5 name the decoder of a model that also takes images."""
        ends = {role: self.modules[role] for role in ("embed", "layers", "norm", "head")}
        names = replace(self, unused=rf"{self.unused}|^(model\.)?(vision_(tower|model)|multi_modal_projector)\.")
        return (
            names.but(**{role: f"language_model.{module}" for role, module in ends.items()}),
            names.but(**{role: module.replace("model.", "model.language_model.") for role, module in ends.items()}),
        )

    def _named(self, weights: Weights, prefix: str, kv_heads: int) -> Weights:
        stacks: dict[tuple[str, bool, bool], Weights] = defaultdict(dict)
        for role, weight in weights.items():
            # "experts.3.up" is looked up as "experts_up".
            parts = role.removesuffix(".bias").split(".")
            key = "_".join(part for part in parts if not part.isdigit())
            module, is_bias = self.modules[key], role.endswith(".bias")
            stacks_experts = parts[0] == "experts" and "{}" not in module
            suffixes = ("", "_bias") if stacks_experts or key in _PARAMETERS else (".weight", ".bias")
            name = prefix + module.format(*parts[1:2]) + suffixes[is_bias]
            stacks[name, stacks_experts, key in self.interleaved][role] = replace(
                weight,
                name=name,
                transposed=key in self.transposed and not is_bias,
                reshaped=weight.reshaped or key in self.reshaped or (stacks_experts and is_bias),
            )
        named: Weights = {}
        for (_, stacks_experts, interleaved), stack in stacks.items():
            if stacks_experts:
                named |= _stacked_experts(stack, interleaved)
            else:
                named |= _stacked(stack, kv_heads if interleaved else 1) if len(stack) > 1 else stack
        return named


def _stacked(stack: Weights, turns: int) -> Weights:
    """The weights one after another, in so many turns."""
    rows, (_, *columns) = sum(weight.shape[0] for weight in stack.values()), next(iter(stack.values())).shape
    stacked, first_row = {}, 0
    for role, weight in stack.items():
        run = weight.shape[0] // turns
        stacked[role] = replace(weight, packed_shape=(rows, *columns), first_row=first_row)
        if turns > 1:
            stacked[role] = replace(stacked[role], run=run, stride=rows // turns)
        first_row += run
    return stacked


def _stacked_experts(stack: Weights, interleaved: bool) -> Weights:
    experts: dict[int, Weights] = defaultdict(dict)
    for role, weight in stack.items():
        experts[int(role.split(".")[1])][role] = weight
    size, *columns = next(iter(stack.values())).shape
    rows = size * len(experts[0])
    shape = (len(experts), rows, *columns) if columns else (len(experts) * rows,)
    return {
        role: replace(weight, packed_shape=shape, first_row=number * rows + weight.first_row)
        for number, own in experts.items()
        for role, weight in _stacked(own, size if interleaved else 1).items()
    }


def best_match(spellings: Iterable[Names], spec: ModelSpec, stored: Collection[str]) -> tuple[Names, Weights]:
    """The spelling under which most weights are found, or the first of those that tie."""
    best, fewest = None, 0
    for names in (form for spelling in spellings for form in (spelling, spelling.without_base())):
        weights = names.locate(spec)
        missing = sum(weight.name not in stored for role, weight in weights.items() if role != "head")
        if best is None or missing < fewest:
            best, fewest = (names, weights), missing
        if not fewest:
            break
    assert best
    return best


LLAMA = Names(
    {
        "embed": "model.embed_tokens",
        "layers": "model.layers",
        "norm": "model.norm",
        "head": "lm_head",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **{role: f"self_attn.{role}_proj" for role in "qkvo"},
        **{role: f"self_attn.{role}" for role in ("q_norm", "k_norm")},
        **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
        "router": "mlp.gate",
        **{f"experts_{role}": f"mlp.experts.{{}}.{role}_proj" for role in ("gate", "up", "down")},
        **{f"shared_{role}": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
        "shared_router": "mlp.shared_expert_gate",
    }
)
# As transformers 5 holds experts in memory, and saves them if asked to.
STACKED_EXPERTS = {
    "router": "mlp.gate",
    "experts_gate": "mlp.experts.gate_up_proj",
    "experts_up": "mlp.experts.gate_up_proj",
    "experts_down": "mlp.experts.down_proj",
}
# GPT-2's, which several families keep.
GPT = Names(
    {
        "embed": "transformer.wte",
        "positions_embed": "transformer.wpe",
        "layers": "transformer.h",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "attention_norm": "ln_1",
        **dict.fromkeys("qkv", "attn.c_attn"),
        "o": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    }
)
# Megatron's, which BLOOM and Falcon keep.
MEGATRON = Names(
    {
        "embed": "transformer.word_embeddings",
        "layers": "transformer.h",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "attention_norm": "input_layernorm",
        **dict.fromkeys("qkv", "self_attention.query_key_value"),
        "o": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
    interleaved=("q", "k", "v"),
)
MIXTRAL = LLAMA.but(
    router="block_sparse_moe.gate",
    experts_gate="block_sparse_moe.experts.{}.w1",
    experts_up="block_sparse_moe.experts.{}.w3",
    experts_down="block_sparse_moe.experts.{}.w2",
)
GEMMA2 = LLAMA.but(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
