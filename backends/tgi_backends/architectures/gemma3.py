"""Gemma 3 with its vision tower: a fixed number of tokens for an image, which all see each other."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    token_id = settings.integer(settings.first_of("image_token_index", "image_token_id"), 262144)
    rows = settings.integer("mm_tokens_per_image", 256)
    return replace(decoder, vision=VisionSpec("gemma3", token_id, "<start_of_image>", mask="image", rows=rows))


def expand(model: Any, inputs: Inputs) -> Expansion:
    return Expansion(f"\n\n<start_of_image>{'<image_soft_token>' * model.config.mm_tokens_per_image}<end_of_image>\n\n")


def encode(model: Any, inputs: Inputs) -> Any:
    return model.get_image_features(inputs["pixel_values"]).pooler_output


FAMILY = VisionFamily(
    "Gemma3",
    "gemma3_text",
    describe,
    expand,
    ("vision_tower", "multi_modal_projector"),
    encode=encode,
    preprocessing={"do_pan_and_scan": False},
    is_optional=True,
)
