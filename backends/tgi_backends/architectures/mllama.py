"""Llama 3.2 Vision: one token stands for an image, whose tiles the text reads through cross-attention."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import LANGUAGE_MODEL, Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

# A prompt that has no BOS gets it after its leading images.
_REWRITES = ((r"(?s)\A(?!.*<\|begin_of_text\|>)((?:<\|image\|>)*)", r"\1<|begin_of_text|>"),)


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    tower = settings.section("vision_config")
    patches = (tower.integer("image_size", 448) // tower.integer("patch_size", 14)) ** 2 + 1
    vision = VisionSpec(
        "mllama",
        settings.integer(settings.first_of("image_token_index", "image_token_id"), 128256),
        "<|image|>",
        rewrites=_REWRITES,
        adds_special_tokens=False,
        mask="last images",
        rows=tower.integer("max_num_tiles", 4) * patches,
    )
    return replace(decoder, vision=vision)


def expand(model: Any, inputs: Inputs) -> Expansion:
    blank_tiles = int((inputs["aspect_ratio_mask"] == 0).sum())
    return Expansion("<|image|>", padding=blank_tiles * model.model.vision_model.num_patches)


def encode(model: Any, inputs: Inputs) -> Any:
    tiles = model.model.vision_model(inputs["pixel_values"], inputs["aspect_ratio_ids"], inputs["aspect_ratio_mask"])
    return model.model.multi_modal_projector(tiles.last_hidden_state)


TOWER = ("vision_model", "multi_modal_projector")
FAMILY = VisionFamily("Mllama", "mllama_text_model", describe, expand, TOWER, LANGUAGE_MODEL, encode)
