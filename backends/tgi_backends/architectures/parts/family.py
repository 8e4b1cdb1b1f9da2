"""What each model family, which is one `model_type`, declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.names import LLAMA, Names
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec, Task

_TASKS: dict[str, Task] = {
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "Model": "embed",
    "EmbeddingModel": "embed",
}
# MPT's and DBRX's `Family.keys`.
MOSAIC_KEYS = {
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "max_seq_len": "max_position_embeddings",
    "attn_config.kv_n_heads": "num_key_value_heads",
}


@dataclass(frozen=True)
class Family:
    class_prefix: str  # of its classes in a config's `architectures`
    describe: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config leaves out
    # Each way in which its checkpoints name their tensors, the published one first.
    spellings: tuple[Names, ...] = (LLAMA,)
    # Its own names for the usual config keys, which it may nest: {"attn_config.kv_n_heads": "num_key_value_heads"}.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Other values of `model_type`, and other classes in `architectures`, that mean this family generating text.
    aliases: tuple[str, ...] = ()
    # What each of its classes does, by what follows `class_prefix`.
    tasks: Mapping[str, Task] = field(default_factory=_TASKS.copy)

    def read(self, settings: Settings, model_type: str) -> Config:
        """The config of the decoder, which a vision model keeps under `text_config`."""
        if self.aliases and settings.has("text_config"):
            tied = {key: value for key, value in settings.values.items() if key == "tie_word_embeddings"}
            settings = settings.section("text_config").with_defaults(**tied)
        values, labels = dict(settings.values), dict(settings.labels)
        for path, usual in self.keys.items():
            *sections, key = path.split(".")
            if (place := reduce(Settings.section, sections, settings)).has(key):
                values[usual], labels[usual] = place.values[key], path
        config = Config(Settings(values, settings.origin, labels), model_type, self.defaults)
        config.keys_read |= self.keys.keys()
        return config
