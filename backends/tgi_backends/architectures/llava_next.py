"""LLaVA-NeXT: the whole image, then the rows of its tiles without their padding, each ending in a learned newline."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import LANGUAGE_MODEL, Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    token_id = settings.integer(settings.first_of("image_token_index", "image_token_id"), 32000)
    return replace(decoder, vision=VisionSpec("llava_next", token_id, "<image>"))


def expand(model: Any, inputs: Inputs) -> Expansion:
    """Counts the tokens by packing features that are one number wide."""
    config, tiles = model.config, inputs["pixel_values"][0]
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    (packed,), _ = model.model.pack_image_features(
        [tiles.new_zeros(len(tiles), patches, 1)],
        inputs["image_sizes"],
        config.vision_feature_select_strategy,
        tiles.new_zeros(1),
    )
    return Expansion("<image>" * len(packed))


TOWER = ("vision_tower", "multi_modal_projector", "image_newline")
FAMILY = VisionFamily("LlavaNext", "llama", describe, expand, TOWER, LANGUAGE_MODEL)
