"""An adapter that was given as the model. Every request gets it, so it becomes part of the weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tgi_backends.checkpoints.adapters import LOW_RANK_ROLE, Adapter, Factors, Tensors, match_adapter, vocabulary_size
from tgi_backends.checkpoints.peft import SavedAdapter
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.weights import Weights


class Adapted(NamedTuple):
    spec: ModelSpec
    weights: Weights
    tensors: Tensors
    own_factors: Mapping[str, Factors]  # for the layers, which merge them as they load


def apply_adapter(saved: SavedAdapter, spec: ModelSpec, base_weights: Weights, base: Tensors) -> Adapted:
    spec = replace(spec, vocab_size=vocabulary_size(saved, spec, base))
    adapter = match_adapter(saved, spec, base_weights, base)
    rows = {"vocab": spec.vocab_size, "input_vocab": spec.input_vocab_size}
    weights = {
        role: replace(weight, shape=(rows[weight.rows_by], *weight.shape[1:])) if weight.rows_by in rows else weight
        for role, weight in base_weights.items()
    }
    if spec.tied_head and spec.task == "generate" and _unties(saved, adapter):
        spec, weights["head"] = replace(spec, tied_head=False), weights["embed"]

    tensors = dict(base)
    for role, replacement in adapter.replacements.items():
        if role in weights:
            weights[role] = replace(replacement.spec, name=f"the adapter's {replacement.spec.name}")
            tensors[weights[role].name] = replacement.tensor
    for name in {weight.name for weight in base_weights.values()} - {weight.name for weight in weights.values()}:
        tensors.pop(name, None)

    factors = {role: one for role, one in adapter.factors.items() if role in weights}
    stuck = {
        one.spec.name
        for role, one in factors.items()
        if (tensor := tensors.get(weights[role].name))
        and tensor.dtype not in FLOAT_TYPES.values()
        and not LOW_RANK_ROLE.fullmatch(role)
    }
    saved.refuse_tensors(sorted(stuck), "These are quantised in the base model. Name the 16-bit one as its base")
    return Adapted(spec, weights, tensors, factors)


def _unties(saved: SavedAdapter, adapter: Adapter) -> bool:
    """PEFT changes only the end that it is told to. An embedding that merely grew stays tied."""
    if adapter.factors.keys() & {"embed", "head"}:
        return True
    ends = [one for role in ("embed", "head") if (one := adapter.replacements.get(role))]
    return not all(saved.keeps_tied(one.spec.name) for one in ends)
