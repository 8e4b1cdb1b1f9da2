"""The one comparison of a checkpoint's tensors with what its config calls for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tgi_backends.checkpoints.quantised.coded import CodedTensor
from tgi_backends.checkpoints.sources.stored import BLOCKS, GGUF_BLOCKS, GROUP_FORMATS, SIZES, StoredTensor
from tgi_backends.common.files import some_of
from tgi_backends.specs.model import MlpSpec, ModelSpec
from tgi_backends.specs.weights import WeightSpec

_ROTARY_BUFFER = re.compile(r"(^|\.)rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
# What reinforcement learning with TRL or trlX adds to a model. Generating reads none of it.
TRAINING_HEAD = re.compile(r"(v_head|value_head|frozen_head|ilql_heads)\.")
_NOT_FOR_EMBEDDING = re.compile(r"projector|^(model\.)?vision_tower|(^|\.)lm_head\.")
_LAYER = re.compile(r"(?:model\.)?layers\.(\d{1,9})\.")
_SPARSE_PART = re.compile(r"(?:model\.)?layers\.(\d{1,9})\.mlp\.(?:gate|experts|shared_expert|shared_expert_gate)\.")


@dataclass(frozen=True)
class Findings:
    missing: list[str]
    surplus: list[str]
    misshapen: list[str]
    unusable: list[str]  # of a type that no kernel takes

    def problems(self, origin: str) -> list[str]:
        matching = "Check that the config and the weights belong to the same model"
        kinds = (
            (self.missing, "lacks tensors that its config calls for", f"{matching}, and that no part is missing"),
            (self.surplus, "has tensors that its config has no use for", f"{matching}, or remove them"),
            (self.misshapen, "has tensors of the wrong shape", matching),
            (self.unusable, "has tensors of an unsupported type", f"Choose weights of type {', '.join(GGUF_BLOCKS)}"),
        )
        return [f"{origin} {what}: {some_of(names)}. {remedy}." for names, what, remedy in kinds if names]


def compare(spec: ModelSpec, weights: Mapping[str, WeightSpec], tensors: Mapping[str, StoredTensor]) -> Findings:
    shapes = {weight.name: weight.stored_shape for weight in weights.values()}
    found = {name: tensors[name] for name in shapes if name in tensors}
    return Findings(
        missing=[name for name in shapes if name not in tensors],
        surplus=[name for name in tensors if name not in shapes and not _is_harmless(spec, name)],
        misshapen=[
            f"{name} is {list(tensor.shape)} instead of {list(shapes[name])}"
            for name, tensor in found.items()
            if tensor.shape != shapes[name]
        ],
        unusable=[f"{name} is {tensor.dtype}" for name, tensor in found.items() if not _is_usable(tensor)],
    )


def _is_usable(tensor: StoredTensor) -> bool:
    has_kernel = tensor.dtype in BLOCKS or tensor.dtype in GROUP_FORMATS
    return isinstance(tensor, CodedTensor) or (has_kernel and tensor.columns % SIZES[tensor.dtype][0] == 0)


def _is_harmless(spec: ModelSpec, name: str) -> bool:
    if _ROTARY_BUFFER.search(name) or TRAINING_HEAD.match(name):
        return True
    if spec.task == "embed" and _NOT_FOR_EMBEDDING.search(name):
        return True
    if (layer := _LAYER.match(name)) and 0 <= int(layer[1]) - len(spec.layers) < spec.unused_layers:
        return True
    # A layer that the config makes dense may still carry the experts that it was trained with.
    part = _SPARSE_PART.match(name) if spec.family.endswith("_moe") else None
    return part is not None and int(part[1]) < len(spec.layers) and isinstance(spec.layers[int(part[1])].mlp, MlpSpec)
