"""What each model family, which is one `model_type`, declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.names import LLAMA, Names
from tgi_backends.specs.model import ModelSpec


@dataclass(frozen=True)
class Family:
    class_prefix: str  # of its classes in a config's `architectures`
    describe: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config leaves out
    # Each way in which its checkpoints name their tensors, the published one first.
    spellings: tuple[Names, ...] = (LLAMA,)
