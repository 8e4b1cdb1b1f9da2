"""Idefics 2: a perceiver gives a fixed number of tokens for the image, and perhaps for each of its quarters."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

_EDGE = "<fake_token_around_image>"
# Neighbouring images share an edge, and a word after an image starts with a space.
_REWRITES = ((_EDGE * 2, _EDGE), (rf"{_EDGE}(?=[^\s<])", f"{_EDGE} "))


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    token_id = settings.integer("image_token_id", 32001)
    return replace(decoder, vision=VisionSpec("idefics2", token_id, "<image>", rewrites=_REWRITES))


def expand(model: Any, inputs: Inputs) -> Expansion:
    return Expansion((_EDGE + "<image>" * model.model.image_seq_len) * len(inputs["pixel_values"][0]) + _EDGE)


FAMILY = VisionFamily(
    "Idefics2", "mistral", describe, expand, ("vision_model", "connector"), (("model.text_model", "lm_head"),)
)
