"""Baichuan 1 and 2, at 7B (RoPE) and 13B (ALiBi). No key names the variant."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Alibi

_ROTARY_BY_HIDDEN_SIZE = {4096: True, 5120: False}
_SECOND_GENERATION_VOCAB = 125696


def describe(config: Config) -> ModelSpec:
    rotary = _ROTARY_BY_HIDDEN_SIZE.get(config.hidden_size, config.has("max_position_embeddings"))
    second = config.size("vocab_size") == _SECOND_GENERATION_VOCAB or "z_loss_weight" in config.values
    if second and config.flag("tie_word_embeddings"):
        config.refuse("tie_word_embeddings", "Baichuan 2 has a head of its own, so set it to false")
    attention = config.attention(positions=config.rope() if rotary else Alibi())
    variant = ("2-" if second else "") + ("7b" if rotary else "13b")
    return config.model(LayerSpec(attention, config.mlp(), config.rms_norm()), variant=variant, norm_head=second)


NAMES = LLAMA.but(**dict.fromkeys("qkv", "self_attn.W_pack"))
FAMILY = Family("Baichuan", describe, {"model_max_length": 4096}, (NAMES,))
