"""Qwen2-VL: a token for every few patches of an image at its own size, placed by row and column with M-RoPE."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

_PAD = "<|image_pad|>"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}


def text_config(settings: Settings) -> Settings:
    """The published configs have the decoder's keys at the top, and call a rotation with no scaling "mrope"."""
    text = settings.section("text_config") if settings.has("text_config") else settings
    values = {**_DEFAULTS, **text.values, "model_type": "qwen2"}
    for key in _ROPE_KEYS:
        values[key] = {name: "default" if one == "mrope" else one for name, one in text.section(key).values.items()}
    return Settings(values, text.origin)


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    given, frequencies = text_config(settings), decoder.attention.head_dim // 2
    place = next((given.section(key) for key in _ROPE_KEYS if given.values[key]), given)
    sections = place.integers("mrope_section") or (16, 24, 24)
    if len(sections) != 3 or sum(sections) != frequencies:
        place.refuse("mrope_section", f"set it to three numbers that add up to {frequencies}")
    rope = replace(decoder.ropes[0], sections=sections)
    token_id = settings.integer("image_token_id", 151655)
    vision = VisionSpec(settings.word("model_type"), token_id, _PAD, f"<|vision_start|>{_PAD}<|vision_end|>")
    return replace(decoder.map_layers(lambda layer: layer.with_attention(positions=rope)), vision=vision)


def expand(model: Any, inputs: Inputs) -> Expansion:
    rows, columns = (inputs["image_grid_thw"][0, 1:] // model.config.vision_config.spatial_merge_size).tolist()
    return Expansion(_PAD * (rows * columns), (rows, columns))


FAMILY = VisionFamily(
    "Qwen2VL", "qwen2", describe, expand, ("visual",), (("model.language_model", "lm_head"),), text_config=text_config
)
