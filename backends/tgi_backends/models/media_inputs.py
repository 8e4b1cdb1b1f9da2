"""The inputs of a step that only a model with images or an encoder has. Like the others, they keep their addresses."""

from dataclasses import replace

import torch
from torch import Tensor

from tgi_backends.layers.network import Network
from tgi_backends.models.layout import AXES, COLUMNS, MEMORY_VISIBLE, READS_MEMORY, VISIBLE, plain_rows
from tgi_backends.models.plan import StepPlan
from tgi_backends.models.transfer import Mirror, Uploads
from tgi_backends.ops.interface import Step


class MediaInputs:
    def __init__(self, decoder: Network, step_tokens: int, uploads: Uploads) -> None:
        spec, ops = decoder.spec, decoder.ops
        self._group = decoder.group
        self._mirror = Mirror(uploads, step_tokens * COLUMNS)
        self._host, self._table = self._mirror.host.reshape(-1, COLUMNS), self._mirror.tensor.view(-1, COLUMNS)
        self._is_causal = spec.vision is not None and spec.vision.mask == "causal"
        self._features: Tensor | None = None  # zeros, but for the rows of images
        self._filled = 0  # the rows that an earlier step may have written
        if not spec.encoder:
            width = spec.memory_size or spec.hidden_size
            self._features = torch.zeros(step_tokens, width, dtype=ops.activation_dtype, device=ops.device)

    def load(self, plan: StepPlan, padded_tokens: int) -> None:
        tokens = len(plan.positions)
        self._host[:tokens], self._host[tokens:padded_tokens] = plain_rows(plan.positions), 0
        for row, table in plan.tables:
            self._host[row : row + len(table)] = table
        self._mirror.send(0, padded_tokens * COLUMNS)
        if self._features is None:
            return
        if self._filled:
            self._features[: self._filled].zero_()
        self._filled = tokens if plan.has_features else 0
        if self._group.rank == 0:
            for row, features in plan.features:
                self._features[row : row + len(features)] = features
        if self._filled and self._group.size > 1:
            self._group.broadcast(self._features[:tokens])

    def view(self, step: Step) -> Step:
        table = self._table[: len(step.slots)]
        return replace(
            step,
            features=None if self._features is None else self._features[: len(table)],
            visible=None if self._is_causal else table[:, VISIBLE],
            memory_visible=table[:, MEMORY_VISIBLE],
            reads_memory=table.view(torch.float32)[:, READS_MEMORY],
            axes=table[:, AXES],
        )
