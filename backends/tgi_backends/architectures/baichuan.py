"""Baichuan 1 and 2, at 7B (RoPE) and 13B (ALiBi). No key names the variant."""

from collections.abc import Collection
from dataclasses import replace

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights

_ROTARY_BY_HIDDEN_SIZE = {4096: True, 5120: False}
_SECOND_GENERATION_VOCAB = 125696


def configure(settings: Settings) -> ModelConfig:
    config = blocks.decoder_config(settings, "baichuan", positions=4096)
    rotary = _ROTARY_BY_HIDDEN_SIZE.get(config.hidden_size, settings.has("max_position_embeddings"))
    second = config.vocab_size == _SECOND_GENERATION_VOCAB or "z_loss_weight" in settings.values
    variant = ("2-" if second else "") + ("7b" if rotary else "13b")
    if second and config.tied_head:
        settings.refuse("tie_word_embeddings", "Baichuan 2 has a head of its own, so set it to false")
    return replace(config, variant=variant, rope=config.rope if rotary else None, norm_head=second)


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    layer = blocks.attention(config) | blocks.mlp(config)
    shape = (sum(layer[role].shape[0] for role in "qkv"), config.hidden_size)
    first_row = 0
    for role in "qkv":
        layer[role] = blocks.packed(layer[role], "self_attn.W_pack.weight", shape, first_row)
        first_row += layer[role].shape[0]
    return blocks.decoder(config, lambda _: layer)


FAMILY = blocks.Family("Baichuan", configure, weights)
