"""What both ways of running a transformers model share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tgi_backends.layers.network import Network
from tgi_backends.layers.parallel import Group
from tgi_backends.layers.positions import Angles
from tgi_backends.ops.interface import KvCache, Ops, Step
from tgi_backends.specs.model import ModelSpec


class TransformersNetwork(Network):
    def __init__(self, model: Any, spec: ModelSpec, ops: Ops[Any, Any], group: Group, output_rows: int) -> None:
        self.model, self.spec, self.ops, self.group = model, spec, ops, group
        self.cached_heads = []
        self.outputs = torch.empty(output_rows, spec.vocab_size, device=ops.device)

    def forward(self, step: Step, angles: Angles, caches: Sequence[KvCache]) -> None:
        # The model calls torch, which cannot be recorded. `collective` makes a replay return to Python for it.
        self.ops.collective(partial(torch.no_grad()(self.compute), step, caches))

    @abstractmethod
    def compute(self, step: Step, caches: Sequence[KvCache]) -> None:
        """Leave the logits of the step's output rows in `outputs`."""
