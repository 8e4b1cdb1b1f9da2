"""Idefics 3: a grid of tiles, each labelled with its place, and then the whole image as one more."""

from dataclasses import replace
from itertools import repeat
from typing import Any

from tgi_backends.architectures.parts.vision import Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

_EDGE = "<fake_token_around_image>"


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    token_id = settings.integer("image_token_id", 128257)
    return replace(decoder, vision=VisionSpec(settings.word("model_type"), token_id, "<image>"))


def expand(model: Any, inputs: Inputs) -> Expansion:
    tile, rows, columns = "<image>" * model.model.image_seq_len, int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
    lines = [
        "".join(f"{_EDGE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    return Expansion("".join(lines) + "\n" * bool(lines) + f"{_EDGE}<global-img>{tile}{_EDGE}")


def encode(model: Any, inputs: Inputs) -> Any:
    """A tile at a time, which needs a fraction of the memory and stays in a CPU's caches."""
    pixels, mask = inputs["pixel_values"], inputs.get("pixel_attention_mask")
    masks = repeat(None) if mask is None else mask.split(1, dim=1)
    tiles = zip(pixels.split(1, dim=1), masks, strict=False)
    return [model.get_image_features(*tile).pooler_output[0] for tile in tiles]


FAMILY = VisionFamily(
    "Idefics3",
    "llama",
    describe,
    expand,
    ("vision_model", "connector"),
    (("model.text_model", "lm_head"),),
    encode,
    {"return_row_col_info": True},
)
