"""The embedding and the LM head, each split among the ranks by vocabulary."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.parallel import Group
from tgi_backends.layers.replacements import load_embedding_differences, load_head_differences
from tgi_backends.ops.interface import Step


class Embedding:
    def __init__(self, builder: Builder, group: Group) -> None:
        self.matrix = builder.matrix("embed")
        self._differences = load_embedding_differences(builder)
        self._ops = builder.ops
        self._group = group
        self._has_images = builder.spec.vision is not None and not builder.spec.vision.is_memory
        self._first_id = builder.share.vocab.start
        # The models' own code rounds it to their type, and they were trained with that value.
        self._scale = torch.tensor(builder.spec.embedding_scale, dtype=self._ops.dtype).item()
        learned, norm = builder.spec.learned_positions, builder.spec.embedding_norm
        self._positions = builder.matrix("positions.embed") if learned else None
        self._first_position = -learned.offset if learned else 0
        self._norm = builder.norm("embed_norm", norm) if norm else None

    def forward(self, step: Step, out: Tensor, scratch: Tensor) -> Tensor | None:
        """Returns any learned position embeddings, which the first `add_norm` adds to `out` for free."""
        self._ops.embed(step.token_ids, self.matrix, self._first_id, out)
        if self._differences:
            ids, first = step.token_ids, self._first_id
            self._differences.add(step.adapters, lambda table, own: self._ops.embed(ids, table, first, own), out)
        self._group.all_reduce(out)
        if self._scale != 1:
            self._ops.scale(out, self._scale)
        if self._has_images:  # whose tokens have no id, and so zeros until here
            assert step.features is not None
            self._ops.add(step.features, out)
        if self._norm:
            self._ops.add_norm(out, None, self._norm, out)
        if self._positions is None:
            return None
        assert step.positions is not None
        self._ops.embed(step.positions, self._positions, self._first_position, scratch)
        return scratch


def load_head_matrix(builder: Builder) -> Any:
    return builder.ops.pack([builder.rows("head", unit_length=builder.spec.norm_head)], builder.bias(["head"]))


class Head:
    def __init__(self, builder: Builder, group: Group, embedding: Embedding, rows: int) -> None:
        spec = builder.spec
        self._ops = builder.ops
        self._group = group
        self._shares = [share.vocab for share in builder.shares]
        self.matrix = embedding.matrix if spec.tied_head else load_head_matrix(builder)
        self._scale, self._soft_cap = spec.logit_scale, spec.logit_soft_cap
        self._updates = load_updates(builder, "head")
        self._differences = load_head_differences(builder, rows)
        self.logits = builder.buffer("logits", spec.vocab_size, torch.float32, rows)
        if group.size > 1:
            widest = max(map(len, self._shares))
            self._own = builder.buffer("own logits", widest, torch.float32, rows)
            self._gathered = [torch.empty_like(self._own) for _ in range(group.size if group.rank == 0 else 0)]

    def forward(self, x: Tensor, adapters: Tensor | None) -> None:
        """Fills `logits` on rank 0."""
        group, rows = self._group, x.shape[0]
        own = (self._own if group.size > 1 else self.logits)[:rows]
        logits = own[:, : len(self._shares[group.rank])]
        self._ops.logits(x, self.matrix, logits)
        if self._differences:
            self._differences.add(adapters, partial(self._ops.logits, x), logits)
        if self._updates:
            self._updates.add(x, adapters, logits)
        if self._scale != 1 or self._soft_cap:
            self._ops.scale(logits, self._scale, self._soft_cap)
        if group.size > 1:
            group.gather_columns(own, self._shares, [part[:rows] for part in self._gathered], self.logits[:rows])
