"""Merges an adapter that was given as the model into the parameters that transformers loaded."""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tgi_backends.checkpoints.peft import SavedAdapter, bare_name
from tgi_backends.checkpoints.quantised.coded import read_values
from tgi_backends.checkpoints.sources.stored import StoredTensor


def merge_adapter(model: Any, saved: SavedAdapter) -> None:
    parameters = {bare_name(name): (name, value) for name, value in model.named_parameters(remove_duplicate=False)}
    matrices = {name for name, (_, value) in parameters.items() if value.ndim == 2}
    unknown = [*(saved.loras.keys() - matrices), *(saved.replacements.keys() - parameters.keys())]
    saved.refuse_tensors(sorted(unknown), "Check that it was made for this model")
    for name in {*saved.loras, *saved.replacements}:
        full_name, base = parameters[name]
        module, _, attribute = full_name.rpartition(".")
        owner, weight = model.get_submodule(module), base.float()
        if tensor := saved.replacements.get(name):
            saved.require_shape(name, "", tensor, tuple(base.shape))
            weight = _floats(tensor)
        if name in saved.loras:
            is_transposed = isinstance(owner, Conv1D)
            down, up, scale = saved.checked_lora(name, *(base.T if is_transposed else base).shape)
            change = scale * _floats(up) @ _floats(down)
            weight = weight + (change.T if is_transposed else change)
        # A new parameter, since the old one may be tied to another or mapped from the file.
        setattr(owner, attribute, torch.nn.Parameter(weight.to(base.dtype), requires_grad=False))


def _floats(tensor: StoredTensor) -> Tensor:
    return torch.from_numpy(read_values(tensor)).float().reshape(tensor.shape)
