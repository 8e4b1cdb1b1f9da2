"""Which files of a Hub repository a model needs."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tgi_backends.architectures.registry import has_family
from tgi_backends.checkpoints.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREPROCESSOR,
    choose_gguf,
    speculator_files,
    speculator_kind,
    weight_entries,
    weight_files,
)
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import read_json, read_optional_json
from tgi_backends.common.settings import Settings

_TOKENIZERS = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("vocab.json", "merges.txt"),
    ("tekken.json",),
)
# These name the tokens that end an answer. A model loads without them, so a cache could lack them unnoticed.
EOS_FILES = ("generation_config.json", "tokenizer_config.json")
_TOKENIZER_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (*chain(*_TOKENIZERS), *_TOKENIZER_SETTINGS, "tokenizer_config.json", "additional_chat_templates")
_SETTINGS = (
    *EOS_FILES,
    *_TOKENIZER_SETTINGS,
    "processor_config.json",
    PREPROCESSOR,
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
)


@dataclass(frozen=True)
class Wanted:
    repository: str
    revision: str
    quantisation: str | None  # which of several GGUF files, such as "Q4_K_M"
    weights: bool  # or else only the config and the tokenizer
    adapter: bool = False  # a LoRA adapter, not a whole model
    with_base: bool = False  # an adapter would be served as the model, so its tokenizer is needed too

    @property
    def folder_name(self) -> str:
        """The repository's folder in the Hub's cache."""
        return "--".join(["models", *self.repository.split("/")])

    def adapter_files(self, names: Collection[str]) -> list[str]:
        """Empty for a whole model. TGI's launcher does not say which of the two it asks for, so the files decide."""
        weights = [name for name in ADAPTER_WEIGHTS if name in names]
        is_meant = self.adapter or not (self.quantisation or ("config.json" in names and weight_entries(names)))
        return [weights[0], ADAPTER_CONFIG] if weights and ADAPTER_CONFIG in names and is_meant else []

    def gguf_parts(self, names: Collection[str]) -> list[str]:
        """Empty if the model is served from safetensors or `.bin` files."""
        if not self.quantisation and "config.json" in names and weight_entries(names):
            return []
        return choose_gguf(names, self.quantisation, self.repository)


def unnoticed_files(snapshot: Path) -> tuple[str, ...]:
    """Those that the model in a snapshot would use, though it loads without them."""
    takes_images = "vision_config" in read_optional_json(snapshot / "config.json")
    return (*EOS_FILES, PREPROCESSOR) if takes_images else EOS_FILES


def has_tokenizer(names: Collection[str]) -> bool:
    return any(map(set(names).issuperset, _TOKENIZERS))


def small_files(names: Collection[str]) -> list[str]:
    """All but the weights, in the order to fetch them: a snapshot counts as whole once it has the last ones."""
    tokenizer = next((files for files in _TOKENIZERS if files[0] in names), ())
    templates = sorted(name for name in names if name.startswith("additional_chat_templates/"))
    return [name for name in (*_SETTINGS, *templates, *tokenizer, "config.json") if name in names]


def code_files(config: Path, names: Collection[str]) -> list[str]:
    """The repository's own code, for a model that may need it. Fetching it runs nothing."""
    settings = Settings(read_json(config), str(config))
    needs_code = settings.has("auto_map") and not has_family(settings)
    return sorted(name for name in names if name.endswith(".py") and "/" not in name) if needs_code else []


def complete_model(snapshot: Path, wanted: Wanted) -> Path | None:
    """The model in a cached snapshot, if every file that it needs is there."""
    names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    if wanted.adapter or wanted.adapter_files(names):
        return snapshot if wanted.adapter_files(names) else None
    try:
        if parts := wanted.gguf_parts(names):
            return snapshot / parts[0] if names.issuperset(parts) else None
        if speculator_kind(snapshot):
            weights = speculator_files(snapshot)
            return snapshot if weights and all(path.is_file() for path in weights) else None
        if wanted.quantisation or "config.json" not in names or not has_tokenizer(names):
            return None
        weights = weight_files(snapshot)
        if wanted.weights and not (weights and all(path.is_file() for path in weights)):
            # It imports numpy, which the launcher does without.
            from tgi_backends.checkpoints.sources.folder import read_folder

            read_folder(snapshot)  # which refuses it, unless the absent parts are only an index's
    except LoadError:  # the Hub may have what the cache lacks
        return None
    return snapshot
