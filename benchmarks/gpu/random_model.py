"""A checkpoint of a real model's shapes, with random weights that never touch the disk."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from benchmarks.gpu.shapes import Shape

_POSITIONS = 16384


def llama_config(shape: Shape) -> dict[str, Any]:
    return _sizes(shape) | {"num_key_value_heads": shape.kv_heads, "max_position_embeddings": _POSITIONS}


def random_model(shape: Shape, folder: Path, device: torch.device) -> dict[str, Any]:
    """Write the config and a tokenizer into `folder`, and give the kvargs that load the model."""
    if shape.alibi:
        config = _sizes(shape) | {"model_type": "baichuan", "model_max_length": _POSITIONS}
    else:
        config = llama_config(shape) | {"model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    _tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))
    return {"weight_dir": str(folder), "weight_dict": _weights(shape, device), "device": device.type}


def _sizes(shape: Shape) -> dict[str, Any]:
    return {
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.query_heads,
        "vocab_size": shape.vocabulary,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


def _tokenizer(size: int) -> Tokenizer:
    """Every id has some text, so that decoding costs what it really does."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += (f"Ġw{index}" for index in range(size - len(pieces)))
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return tokenizer


def _weights(shape: Shape, device: torch.device) -> dict[str, Tensor]:
    """All layers have the same numbers on the host, and each gets its own copy on the GPU."""
    generator = torch.Generator(device).manual_seed(0)

    def matrix(rows: int, columns: int = shape.hidden) -> Tensor:
        values = torch.randn(rows, columns, dtype=shape.dtype, device=device, generator=generator)
        return (values * columns**-0.5).cpu()

    ones, kv_width = torch.ones(shape.hidden, dtype=shape.dtype), shape.kv_heads * shape.heads.size
    projections = {"q_proj": shape.hidden, "k_proj": kv_width, "v_proj": kv_width}
    projections = ({"W_pack": shape.qkv_width} if shape.alibi else projections) | {"o_proj": shape.hidden}
    layer = {f"self_attn.{name}": matrix(rows) for name, rows in projections.items()} | {
        "mlp.gate_proj": matrix(shape.intermediate),
        "mlp.up_proj": matrix(shape.intermediate),
        "mlp.down_proj": matrix(shape.hidden, shape.intermediate),
        "input_layernorm": ones,
        "post_attention_layernorm": ones,
    }
    tensors = {f"model.layers.{index}.{name}": layer[name] for index in range(shape.layers) for name in layer}
    tensors |= {"model.embed_tokens": matrix(shape.vocabulary), "model.norm": ones, "lm_head": matrix(shape.vocabulary)}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}
