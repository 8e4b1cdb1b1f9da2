"""PaliGemma 1 and 2: the images, BOS, the text and a newline, in which every token sees every other."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import LANGUAGE_MODEL, Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

_REWRITES = ((r"(?s)\A(.*<image>)(.*)\Z", r"\1<bos>\2\n"),)


def text_config(settings: Settings) -> Settings:
    """The key that is left out is how transformers 5 asks for the prompt's mask."""
    text = settings.section("text_config")
    return Settings({**text.values, "use_bidirectional_attention": None}, text.origin)


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    token_id = settings.integer(settings.first_of("image_token_index", "image_token_id"), 256000)
    vision = VisionSpec("paligemma", token_id, "<image>", rewrites=_REWRITES, adds_special_tokens=False, mask="prompt")
    return replace(decoder, vision=vision)


def expand(model: Any, inputs: Inputs) -> Expansion:
    return Expansion("<image>" * model.config.text_config.num_image_tokens)


TOWER = ("vision_tower", "multi_modal_projector")
FAMILY = VisionFamily("PaliGemma", "gemma", describe, expand, TOWER, LANGUAGE_MODEL, text_config=text_config)
