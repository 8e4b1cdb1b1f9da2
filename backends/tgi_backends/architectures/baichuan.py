"""Baichuan 1 and 2, at 7B (RoPE) and 13B (ALiBi). No key names the variant."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Alibi

_ROTARY_BY_HIDDEN_SIZE = {4096: True, 5120: False}
GENERATION_KEY = "baichuan_generation"  # ours: --baichuan-generation, or what the folder's other files tell
_FIRST_VOCABULARY, _SECOND_VOCABULARY = 64000, 125696
_MOST_ADDED_TOKENS = 8192


def generation_of_vocabulary(size: int) -> int | None:
    published = enumerate((_FIRST_VOCABULARY, _SECOND_VOCABULARY), 1)
    return next((generation for generation, least in published if 0 <= size - least <= _MOST_ADDED_TOKENS), None)


def generation_in_config(config: Settings) -> int | None:
    if config.has(GENERATION_KEY):
        return config.integer(GENERATION_KEY, most=2)
    if "z_loss_weight" in config.values:
        return 2
    # Only the first 7B spells its class so, and only the first generation can tie its head.
    is_first = "BaiChuanForCausalLM" in config.items("architectures") or config.flag("tie_word_embeddings")
    return generation_of_vocabulary(config.integer("vocab_size")) or (1 if is_first else None)


def describe(config: Config) -> ModelSpec:
    rotary = _ROTARY_BY_HIDDEN_SIZE.get(config.hidden_size, config.has("max_position_embeddings"))
    second = generation_in_config(config) == 2
    if second and config.flag("tie_word_embeddings"):
        config.refuse("tie_word_embeddings", "Baichuan 2 has a head of its own, so set it to false")
    attention = config.attention(positions=config.rope() if rotary else Alibi())
    variant = ("2-" if second else "") + ("7b" if rotary else "13b")
    return config.model(LayerSpec(attention, config.mlp(), config.rms_norm()), variant=variant, norm_head=second)


NAMES = LLAMA.but(**dict.fromkeys("qkv", "self_attn.W_pack"))
FAMILY = Family("Baichuan", describe, {"model_max_length": 4096}, (NAMES,))
