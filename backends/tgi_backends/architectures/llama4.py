"""Llama 4 with its vision tower: a grid of tiles if the image needs several, and then the whole image as one."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    token_id = settings.integer(settings.first_of("image_token_index", "image_token_id"), 200092)
    return replace(decoder, vision=VisionSpec("llama4", token_id, "<|image|>"))


def expand(model: Any, inputs: Inputs) -> Expansion:
    tower, (rows, columns) = model.config.vision_config, map(int, inputs["aspect_ratios"][0])
    tile = "<|patch|>" * round((tower.image_size // tower.patch_size * tower.pixel_shuffle_ratio) ** 2)
    line = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
    return Expansion(f"<|image_start|>{line * rows if rows * columns > 1 else ''}<|image|>{tile}<|image_end|>")


def encode(model: Any, inputs: Inputs) -> Any:
    return model.get_image_features(inputs["pixel_values"]).pooler_output


TOWER = ("vision_model", "multi_modal_projector")
FAMILY = VisionFamily("Llama4", "llama4_text", describe, expand, TOWER, encode=encode, is_optional=True)
