"""What `models/runner.py` needs of a model: our decoder, or one from transformers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tgi_backends.layers.parallel import Group
from tgi_backends.layers.positions import Angles
from tgi_backends.ops.interface import Heads, KvCache, Ops, Step
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.positions import Rope


class Network(ABC):
    spec: ModelSpec
    ops: Ops[Any, Any]
    group: Group
    cached_heads: list[Heads]  # of each KV cache that `forward` takes
    ropes: Sequence[Rope] = ()  # whose angles `forward` takes
    takes_adapters: bool = False
    outputs: Tensor  # what `forward` leaves for each output row: logits, or for an embedding model the final state

    @abstractmethod
    def forward(self, step: Step, angles: Angles, caches: Sequence[KvCache]) -> None:
        """Reads the step only through `ops`, so that the pass can be replayed."""
