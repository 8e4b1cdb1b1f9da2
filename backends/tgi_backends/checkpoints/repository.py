"""Which files of a Hub repository a model needs."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tgi_backends.checkpoints.errors import LoadError
from tgi_backends.checkpoints.layout import choose_gguf, weight_entries, weight_files

_TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
)


@dataclass(frozen=True)
class Wanted:
    repository: str
    revision: str
    quantisation: str | None
    weights: bool

    @property
    def folder_name(self) -> str:
        return "--".join(["models", *self.repository.split("/")])

    def gguf_parts(self, names: Collection[str]) -> list[str]:
        """Empty if the model is served from Hugging Face's layout."""
        if not self.quantisation and "config.json" in names and weight_entries(names):
            return []
        return choose_gguf(names, self.quantisation, self.repository)


def small_files(names: Collection[str]) -> list[str]:
    """All but the weights. config.json is last, so that a snapshot that has it has the others."""
    tokenizer = next((files for files in _TOKENIZERS if files[0] in names), ())
    templates = sorted(name for name in names if name.startswith("additional_chat_templates/"))
    return [name for name in (*tokenizer, *_SETTINGS, *templates, "config.json") if name in names]


def complete_model(snapshot: Path, wanted: Wanted) -> Path | None:
    """The model in a cached snapshot, if every file that it needs is there."""
    names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    try:
        if parts := wanted.gguf_parts(names):
            return snapshot / parts[0] if names.issuperset(parts) else None
        if wanted.quantisation or "config.json" not in names or not any(map(names.issuperset, _TOKENIZERS)):
            return None
        weights = weight_files(snapshot)
    except LoadError:  # the Hub may have what the cache lacks
        return None
    return snapshot if not wanted.weights or (weights and all(path.is_file() for path in weights)) else None
