"""Where a checkpoint keeps each weight of a spec."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.roles import end_weights, layer_weights
from tgi_backends.specs.weights import Weights


@dataclass(frozen=True)
class Names:
    """Maps each role, our name for a weight, to its module in the checkpoint, as "q" to "self_attn.q_proj".

    A layer's modules are relative to that layer. Roles that share a module are stacked in one tensor, in the order of
    `specs/roles.py`. That goes for experts too, unless their module has `{}` for the expert's number.
    """

    modules: Mapping[str, str]
    transposed: Collection[str] = ()  # roles that are stored as `[in, out]`
    unused: str = r"(?!)"  # matches the names of stored tensors that the model's own code does not read either

    def but(self, **modules: str) -> "Names":
        return replace(self, modules={**self.modules, **modules})

    def locate(self, spec: ModelSpec) -> Weights:
        weights = self._named(end_weights(spec), "")
        for index, layer in enumerate(spec.layers):
            own = self._named(layer_weights(layer, spec.hidden_size), f"{self.modules['layers']}.{index}.")
            weights |= {f"layers.{index}.{role}": weight for role, weight in own.items()}
        return weights | spec.cache_policy.own_weights(weights)

    def without_base(self) -> "Names":
        """As a model without a head saves itself: "layers.0" in place of "model.layers.0"."""
        base = self.modules["layers"].partition(".")[0] + "."
        return self.but(**{role: module.removeprefix(base) for role, module in self.modules.items()})

    def _named(self, weights: Weights, prefix: str) -> Weights:
        stacks: dict[tuple[str, bool], Weights] = defaultdict(dict)
        for role, weight in weights.items():
            # "experts.3.up" is looked up as "experts_up".
            parts = role.removesuffix(".bias").split(".")
            key = "_".join(part for part in parts if not part.isdigit())
            module, is_bias = self.modules[key], role.endswith(".bias")
            stacks_experts = parts[0] == "experts" and "{}" not in module
            suffix = "" if stacks_experts else ".bias" if is_bias else ".weight"
            name = prefix + module.format(*parts[1:2]) + suffix
            transposed = key in self.transposed and not is_bias
            stacks[name, stacks_experts][role] = replace(weight, name=name, transposed=transposed)
        named: Weights = {}
        for (_, stacks_experts), stack in stacks.items():
            named |= _stacked(stack, stacks_experts)
        return named


def _stacked(stack: Weights, of_experts: bool) -> Weights:
    if len(stack) == 1 and not of_experts:
        return stack
    rows, (_, *columns) = sum(weight.shape[0] for weight in stack.values()), next(iter(stack.values())).shape
    experts = len({role.split(".")[1] for role in stack}) if of_experts else 0
    shape = (experts, rows // experts, *columns) if experts else (rows, *columns)
    stacked, first_row = {}, 0
    for role, weight in stack.items():
        stacked[role] = replace(weight, packed_shape=shape, first_row=first_row)
        first_row += weight.shape[0]
    return stacked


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
