"""Tells Baichuan 1 from 2 by a folder's other files, where the config does not. Their tensors look alike."""

from pathlib import Path
from typing import Any

from tgi_backends.architectures.baichuan import GENERATION_KEY, generation_in_config, generation_of_vocabulary
from tgi_backends.common.files import read_bytes
from tgi_backends.common.settings import Settings


def settle_generation(settings: Settings, folder: Path, given: int | None) -> tuple[Settings, tuple[str, ...]]:
    """The config with the generation that is `given` or found, and what the operator should be told."""
    classes = " ".join(map(str, settings.items("architectures"))).lower()
    if settings.word("model_type", "baichuan" if "baichuan" in classes else "") != "baichuan":
        return settings, ("--baichuan-generation has no effect: this is not a Baichuan model.",) if given else ()
    if generation := given or generation_in_config(settings) or _in_code(folder) or _in_tokenizer(folder):
        return Settings({**settings.values, GENERATION_KEY: generation}, settings.origin), ()
    return settings, (
        f"Nothing in {folder} tells Baichuan 1 from Baichuan 2, which normalises its head. It is served as "
        "Baichuan 1. Set --baichuan-generation to 1 or 2 to say which it is.",
    )


def _in_code(folder: Path) -> int | None:
    path = folder / "modeling_baichuan.py"
    if not path.is_file():
        return None
    return 2 if b"NormHead(" in read_bytes(path) else 1


def _in_tokenizer(folder: Path) -> int | None:
    """Added tokens are kept in another file, so this one has the size that it was published with."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2  # built at import, where a type checker cannot see them
    path = folder / "tokenizer.model"
    if not path.is_file():
        return None
    try:
        return generation_of_vocabulary(len(messages.ModelProto.FromString(read_bytes(path)).pieces))
    except DecodeError:  # loading the tokenizer reports it
        return None
