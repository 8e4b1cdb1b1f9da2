"""Random LoRA adapters in PEFT's layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tgi_backends.architectures.registry import FAMILIES
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tgi_backends.options.kvargs import Kvargs


def write_adapter(model: Path, folder: Path, rank: int) -> Path:
    """One that changes every matrix of every layer."""
    model_spec = open_checkpoint(Kvargs(str(model))).spec
    tensors = {}
    for role, spec in FAMILIES[model_spec.family].spellings[0].locate(model_spec).items():
        if role.startswith("layers.") and len(spec.shape) == 2:
            module, (outputs, inputs) = spec.name.removesuffix(".weight"), spec.stored_shape
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
            tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS[0])
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder
