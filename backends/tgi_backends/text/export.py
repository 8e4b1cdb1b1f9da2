"""Writing a tokenizer in the one form that every release of TGI's router can load."""

import json
from pathlib import Path
from typing import Any

from tgi_backends.architectures.registry import CLASS_PREFIXES, identify_vision
from tgi_backends.checkpoints.layout import (
    OWN_ADAPTER,
    OWN_SPECULATOR,
    PREPROCESSOR,
    find_gguf,
    list_folder,
    weight_entries,
)
from tgi_backends.checkpoints.tower import image_settings
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path
from tgi_backends.common.settings import folder_settings
from tgi_backends.text.chat import Chat, load_chat
from tgi_backends.text.tokenizer import Tokenizer, load_tokenizer

_CONFIG = "config.json"
_LLAMA4_TILES = 16  # transformers' default


def export_tokenizer(path: str | Path, out_dir: str | Path) -> None:
    """Write the tokenizer, the chat template and any settings for images, for a folder or a GGUF file."""
    path, out_dir = as_path(path), as_path(out_dir)
    tokenizer = load_tokenizer(path)
    config_file = find_gguf(path) or path / _CONFIG
    # An adapter and its base are shown as one folder of links.
    homes = (config_file.parent, config_file.resolve().parent, path / OWN_ADAPTER, path / OWN_SPECULATOR)
    if out_dir.resolve() in map(Path.resolve, homes):
        raise LoadError(f"{out_dir} is the model's own folder. Export the tokenizer to another.")
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= tokenizer.vocabulary.named_tokens
    if template := _chat_template(load_chat(path, tokenizer), tokenizer):
        config["chat_template"] = template
    files = {"tokenizer.json": _description(tokenizer), "tokenizer_config.json": config}
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        if not weight_entries(list_folder(out_dir)):  # another model's folder keeps its own config
            if identify_vision(folder_settings(out_dir, _CONFIG)):  # from an earlier export
                for name in (_CONFIG, PREPROCESSOR):
                    (out_dir / name).unlink(missing_ok=True)
            files |= _image_files(path)
        for name, content in files.items():
            (out_dir / name).unlink(missing_ok=True)  # it may be a link into a cache, which must not be written
            (out_dir / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    except OSError as error:
        raise LoadError(f"{out_dir} cannot be written: {error.strerror}. Choose another folder.") from None


def _image_files(folder: Path) -> dict[str, dict[str, Any]]:
    """Without a vision model's config, the router takes an image's URL for text, and counts all of it as tokens."""
    if find_gguf(folder):
        return {}
    config = folder_settings(folder, _CONFIG)
    if not (family := identify_vision(config)) or not (settings := image_settings(folder)):
        return {}
    # The router panics on a Llama 4 image unless it finds both the class and the number of tiles.
    defaults = {"max_patches": _LLAMA4_TILES} if family == "llama4" else {}
    return {
        _CONFIG: dict(config.values),
        PREPROCESSOR: {**defaults, **settings, "processor_class": f"{CLASS_PREFIXES[family]}Processor"},
    }


def _description(tokenizer: Tokenizer) -> dict[str, Any]:
    vocabulary = tokenizer.vocabulary
    description = json.loads(vocabulary.encoder.to_json())
    model = description["model"]
    # Before release 0.20, tokenizers reads a merge only as one string.
    if "merges" in model and not any(" " in left + right for left, right in model["merges"]):
        model["merges"] = [" ".join(merge) for merge in model["merges"]]

    names = {token: tokenizer.token_bytes(token).decode() for token in vocabulary.prefix + vocabulary.suffix}

    def framed(sequence: str, type_id: int) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": names[token], "type_id": type_id}} for token in tokens]
            for tokens in (vocabulary.prefix, vocabulary.suffix)
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": type_id}}, *after]

    description["post_processor"] = {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]} for token, name in names.items()},
    }
    return description


def _chat_template(chat: Chat, tokenizer: Tokenizer) -> str | None:
    if chat.source or not chat.role_ids:
        return chat.source
    user, assistant = (json.dumps(tokenizer.token_text(chat.role_ids[role])) for role in ("user", "assistant"))
    return (
        "{% for message in messages %}"
        f"{{% if message['role'] == 'user' %}}{{{{ {user} }}}}"
        f"{{% elif message['role'] == 'assistant' %}}{{{{ {assistant} }}}}{{% endif %}}"
        "{{ message['content'] }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant} }}}}{{% endif %}}"
    )
