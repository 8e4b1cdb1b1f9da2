"""Transformers' image processor, and its model with weights in the vision tower alone."""

from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor

from tgi_backends.architectures.parts.vision import VisionFamily, tower_name
from tgi_backends.checkpoints.checkpoint import Checkpoint, Tensors
from tgi_backends.checkpoints.quantised.coded import CodedSlice, CodedTensor, read_values
from tgi_backends.checkpoints.quantised.detection import gather_matrices
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.checkpoints.verification import Findings
from tgi_backends.common.errors import LoadError
from tgi_backends.ops.interface import WeightRows
from tgi_backends.ops.reference import as_floats
from tgi_backends.specs.weights import WeightSpec


def load_processor(folder: str) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def empty_model(checkpoint: Checkpoint, family: VisionFamily, dtype: torch.dtype) -> Any:
    """Its parameters take no memory. The tower's computed buffers, such as rotary angles, are ready on the CPU."""
    assert checkpoint.spec.vision
    values = {key: value for key, value in checkpoint.settings.values.items() if key != "quantization_config"}
    config = transformers.CONFIG_MAPPING[checkpoint.spec.vision.model_type].from_dict(deepcopy(values))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype, trust_remote_code=False)
    for name, buffer in list(model.named_buffers()):
        if family.is_in_tower(name):
            replace_attribute(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def tower_tensors(checkpoint: Checkpoint, family: VisionFamily, model: Any) -> Tensors:
    """By their names in `model`. Raises LoadError unless they are exactly those that it calls for."""
    shapes = {name: tuple(one.shape) for name, one in model.state_dict().items() if family.is_in_tower(name)}
    weights = {name: WeightSpec(tower_name(name), shape) for name, shape in shapes.items()}
    stored = {tower_name(name): tensor for name, tensor in checkpoint.tower.items()}
    stored = gather_matrices(checkpoint.declared, weights, stored, checkpoint.origin)
    found = {name: stored[weight.name] for name, weight in weights.items() if weight.name in stored}
    known = {tower_name(name) for name in (*shapes, *dict(model.named_buffers()))}
    findings = Findings(
        missing=[weight.name for name, weight in weights.items() if name not in found],
        surplus=[name for name in stored if name not in known],
        misshapen=[
            f"{tower_name(name)} is {list(tensor.shape)} instead of {list(shapes[name])}"
            for name, tensor in found.items()
            if tensor.shape != shapes[name]
        ],
        unusable=[
            f"{tower_name(name)} is {tensor.dtype}"
            for name, tensor in found.items()
            if not isinstance(tensor, CodedTensor) and tensor.dtype not in FLOAT_TYPES.values()
        ],
    )
    if problems := findings.problems(checkpoint.origin):
        raise LoadError(" ".join(problems))
    return found


def read_floats(tensor: StoredTensor) -> Tensor:
    if not isinstance(tensor, CodedTensor):
        return torch.from_numpy(read_values(tensor)).reshape(tensor.shape)
    part = CodedSlice(tensor, *map(range, tensor.shape))
    order = None if part.order is None else torch.from_numpy(part.order)
    blocks = WeightRows(part.rows, part.columns, lambda *span: torch.from_numpy(part.read(*span)), part.dtype, order)
    return as_floats(blocks).read(0, part.rows)


def replace_attribute(model: Any, name: str, value: object) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)
