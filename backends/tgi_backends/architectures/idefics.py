"""Idefics 1: one token stands for an image, which the text reads through cross-attention, after a perceiver."""

from dataclasses import replace
from typing import Any

from tgi_backends.architectures.parts.vision import Expansion, Inputs, VisionFamily
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

_EDGE = "<fake_token_around_image>"
# Neighbouring images share an edge, each piece of text loses its outer spaces, and BOS is written as text.
_REWRITES = ((_EDGE * 2, _EDGE), (rf"(\A|{_EDGE}) +", r"\1"), (rf"(?<! ) +(\Z|{_EDGE})", r"\1"), (r"\A(<s>)?", "<s>"))


def text_config(settings: Settings) -> Settings:
    return Settings({**settings.values, "model_type": "idefics_text"}, settings.origin)


def describe(settings: Settings, decoder: ModelSpec) -> ModelSpec:
    tower = settings.section("vision_config")
    patches = (tower.integer("image_size", 224) // tower.integer("patch_size", 14)) ** 2 + 1
    latents = settings.section("perceiver_config").integer("resampler_n_latents", 64)
    vision = VisionSpec(
        "idefics",
        settings.integer("vocab_size", 32000) + 1,  # the config does not say: the first added token is the edge
        "<image>",
        rewrites=_REWRITES,
        adds_special_tokens=False,
        mask="last image",
        rows=latents if settings.flag("use_resampler") else patches,
        end_token=next(iter(settings.integers("eos_token_id")), 2),
    )
    return replace(decoder, vision=vision)


def expand(model: Any, inputs: Inputs) -> Expansion:
    return Expansion(f"{_EDGE}<image>{_EDGE}")


def encode(model: Any, inputs: Inputs) -> Any:
    patches = model.model.vision_model(inputs["pixel_values"]).last_hidden_state
    return model.model.perceiver_resampler(patches) if model.config.use_resampler else patches


TOWER = ("vision_model", "perceiver_resampler")
FAMILY = VisionFamily(
    "Idefics",
    "idefics_text",
    describe,
    expand,
    TOWER,
    encode=encode,
    text_config=text_config,
    class_suffix="ForVisionText2Text",
)
