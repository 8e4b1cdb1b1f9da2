"""What a family that takes images declares. Its decoder has a family of its own, and the rest is transformers'."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tgi_backends.architectures.parts.names import Names
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec

# What transformers' image processor makes of one image, as a batch of one.
Inputs = Mapping[str, Any]

_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
# A published `text_config` leaves out the sizes that are transformers' defaults.
_DEFAULT_SIZES = {
    "llama": (4096, 11008, 32, 32, 32000),
    "mistral": (4096, 14336, 32, 32, 32000),
    "gemma": (3072, 24576, 28, 16, 256000),
    "gemma2": (2304, 9216, 26, 8, 256000),
    "qwen2": (4096, 22016, 32, 32, 151936),
}
_TIED = "tie_word_embeddings"


class Expansion(NamedTuple):
    text: str  # replaces the image's placeholder
    grid: tuple[int, int] | None = None  # this and the next are as in `EncodedImage`
    padding: int = 0


def image_features(model: Any, inputs: Inputs) -> Any:
    return model.get_image_features(**inputs).pooler_output[0]


@dataclass(frozen=True)
class VisionFamily:
    """Its functions get transformers' whole model, in which only the `tower` has weights."""

    class_prefix: str
    decoder: str  # the `model_type` of a `text_config` that names none
    describe: Callable[[Settings, ModelSpec], ModelSpec]  # from the whole config and the decoder's spec
    expand: Callable[[Any, Inputs], Expansion]
    tower: tuple[str, ...]  # the modules that encode an image, with the projector
    # Where checkpoints keep the decoder and its head, if not where its own family looks for them.
    decoder_at: tuple[tuple[str, str], ...] = ()
    encode: Callable[[Any, Inputs], Any] = image_features  # gives features as `[..., width]`, or a list of such parts
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # what its processor passes to the image processor
    text_config: Callable[[Settings], Settings] = lambda settings: settings.section("text_config")
    is_optional: bool = False  # it is served for text where its images cannot be
    class_suffix: str = "ForConditionalGeneration"

    def decoder_settings(self, settings: Settings) -> Settings:
        text = self.text_config(settings)
        model_type = text.word("model_type", self.decoder)
        values = dict(zip(_SIZE_KEYS, _DEFAULT_SIZES.get(model_type, ()), strict=False)) | dict(text.values)
        # Releases differ on which of the two counts. A stored head that is not tied after all is still used.
        if stated := [place.flag(_TIED) for place in (settings, text) if place.has(_TIED)]:
            values[_TIED] = any(stated)
        return Settings(values | {"model_type": model_type, "architectures": None}, text.origin, text.labels)

    def spellings(self, own: Iterable[Names]) -> list[Names]:
        """`own` are those of the decoder's family."""
        return [*(names.moved(*place) for names in own for place in self.decoder_at), *own]

    def is_in_tower(self, tensor_name: str) -> bool:
        return tower_name(tensor_name).partition(".")[0] in self.tower


def tower_name(name: str) -> str:
    """A tensor's name without the levels on which transformers 4 and 5 differ."""
    return re.sub(r"^vision_tower\.vision_model\.", "vision_tower.", name.removeprefix("model."))


# As transformers 4 and 5 name the decoders of LLaVA and its like.
LANGUAGE_MODEL = (("language_model.model", "language_model.lm_head"), ("model.language_model", "lm_head"))
