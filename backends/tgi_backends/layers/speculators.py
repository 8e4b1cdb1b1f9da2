"""The speculators' networks. They run whole on rank 0, however the model is divided."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tgi_backends.layers.builder import Builder
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.layer import load_layers
from tgi_backends.layers.network import Network
from tgi_backends.layers.positions import Angles
from tgi_backends.ops.interface import KvCache, Norm, Step
from tgi_backends.specs.model import NormSpec
from tgi_backends.specs.speculators import Eagle3, Medusa, MlpSpeculator

_MLP_NORM = NormSpec(1e-6, biased=True)


class DraftHeads(ABC):
    """Heads with no KV cache, which read the model's final states. `guess` is called for each head in turn."""

    is_recurrent: bool  # heads after the first read the state of the head before

    def __init__(self, builder: Builder, decoder: Decoder) -> None:
        self._ops = builder.ops
        self._final_states = decoder.final_states
        self._x = builder.buffer("input", builder.spec.hidden_size)
        self.logits = builder.buffer("logits", builder.spec.vocab_size, torch.float32)

    @abstractmethod
    def guess(self, head: int, rows: Tensor, token_ids: Tensor) -> None:
        """Fill the first `logits`, from those rows of the states and the token that each of them gave."""


class MedusaHeads(DraftHeads):
    is_recurrent = False

    def __init__(self, builder: Builder, decoder: Decoder, spec: Medusa, heads: int, lm_head: Any) -> None:
        super().__init__(builder, decoder)
        self._blocks = [
            [builder.matrix(f"{head}.{block}", activation="silu") for block in range(spec.blocks)]
            for head in range(heads)
        ]
        self._heads = [lm_head if spec.shares_head else builder.matrix(f"{head}.head") for head in range(heads)]
        self._delta = builder.buffer("delta", builder.spec.hidden_size)

    def guess(self, head: int, rows: Tensor, token_ids: Tensor) -> None:
        ops, (x, delta, logits) = self._ops, (each[: len(rows)] for each in (self._x, self._delta, self.logits))
        ops.take_rows(self._final_states, rows, x)
        for block in self._blocks[head]:
            ops.linear(x, block, delta)
            ops.add(delta, x)
        ops.linear(x, self._heads[head], logits)


class MlpHeads(DraftHeads):
    is_recurrent = True

    def __init__(self, builder: Builder, decoder: Decoder, spec: MlpSpeculator, heads: int) -> None:
        super().__init__(builder, decoder)
        matrix = cache(builder.matrix)  # so that tied ones are held once
        self._matrices = [[matrix(spec.role(part, i)) for part in ("embed", "proj", "head")] for i in range(heads)]
        self._norms = [builder.norm(spec.role("norm", head), _MLP_NORM) for head in range(heads)]
        halves = torch.full((builder.spec.hidden_size,), math.sqrt(0.5), device=self._ops.device)
        self._input_norm = Norm(halves, _MLP_NORM.eps) if spec.scales_input else None
        # By the number of heads that were trained, however few are used.
        self._state_weight = 0.5 ** (0.5 / spec.heads)
        self._token_weight = math.sqrt((1 - self._state_weight**2) * spec.width / 2)
        self._buffers = [builder.buffer(name, spec.width) for name in ("state", "taken", "projected", "embedded")]

    def guess(self, head: int, rows: Tensor, token_ids: Tensor) -> None:
        ops, (embedding, projection, output) = self._ops, self._matrices[head]
        state, taken, projected, embedded = (each[: len(rows)] for each in self._buffers)
        x = taken if head else self._x[: len(rows)]
        ops.take_rows(self._buffers[0] if head else self._final_states, rows, x)
        if self._input_norm and not head:
            ops.add_norm(x, None, self._input_norm, x)
        ops.linear(x, projection, projected)
        ops.scale(projected, self._state_weight)
        ops.embed(token_ids, embedding, 0, embedded)
        ops.scale(embedded, self._token_weight)
        ops.add_norm(projected, embedded, self._norms[head], taken)
        ops.activate(taken, "gelu", state)
        ops.linear(state, output, self.logits[: len(rows)])


class EagleNetwork(Network):
    """One decoder layer, whose input at a position is the state there beside the embedding of the next token.

    A step with no outputs follows the model's last step row for row. It makes states from the inputs of some of
    the model's layers, and caches their keys and values. Any other step has one token for each sequence, and turns
    `rows` of the states into the next ones.
    """

    def __init__(
        self,
        builder: Builder,
        decoder: Decoder,
        spec: Eagle3,
        embedding: Any,
        token_ids: Sequence[int],
        output_rows: int,
    ) -> None:
        self.spec, self.ops, self.group, self.ropes = builder.spec, builder.ops, builder.group, builder.spec.ropes
        self.token_ids = token_ids  # of its logits, which may be fewer than the model's
        self._features = decoder.keep_layer_inputs(spec.feature_layers)
        self._embedding = builder.matrix("embed") if embedding is None else embedding
        self._fuse, self._head = builder.matrix("fuse"), builder.matrix("head")
        (self._layer,) = load_layers(builder, "layers", self.spec.layers)
        self.cached_heads = [self._layer.attention.heads]
        self._state_norm, self._norm = (builder.norm(role, self.spec.final_norm) for role in ("state_norm", "norm"))
        self._feature_norm = builder.norm("feature_norm", self.spec.final_norm) if spec.norms_features else None
        self._norms_residual = spec.norms_residual
        width = self.spec.hidden_size
        self._states, self._pair = builder.buffer("states", width), builder.buffer("pair", 2 * width)
        self._buffers = [builder.buffer(name, width, rows=output_rows) for name in ("residual", "normed", "delta")]
        self.rows = torch.zeros(output_rows, dtype=torch.int32, device=self.ops.device)
        self.outputs = builder.buffer("logits", len(token_ids), torch.float32, output_rows)

    def forward(self, step: Step, angles: Angles, caches: Sequence[KvCache]) -> None:
        ops, layer, count = self.ops, self._layer, len(step.token_ids)
        assert layer.mlp and layer.mlp_norm
        if not len(step.output_rows):
            features, states = self._features[:count], self._states[:count]
            if self._feature_norm:
                ops.add_norm(features, None, self._feature_norm, features)
            ops.linear(features, self._fuse, states)
            layer.attention.mix(self._inputs(step, states), step, angles, caches[0], attends=False)
            return
        residual, normed, delta = (each[:count] for each in self._buffers)
        ops.take_rows(self._states, self.rows[:count], residual)
        layer.attention.mix(self._inputs(step, residual), step, angles, caches[0])
        layer.attention.project(None, None, delta)
        if self._norms_residual:
            ops.add_norm(residual, None, self._state_norm, residual)
        ops.add_norm(residual, delta, layer.mlp_norm, normed)
        layer.mlp.forward(normed, None, delta)
        ops.add_norm(residual, delta, self._norm, normed)
        ops.take_rows(residual, step.output_rows, self._states[:count])
        ops.linear(normed, self._head, self.outputs[:count])

    def _inputs(self, step: Step, states: Tensor) -> Tensor:
        assert self._layer.attention_norm
        pair = self._pair[: len(states)]
        embedded, normed = pair.chunk(2, 1)
        self.ops.embed(step.token_ids, self._embedding, 0, embedded)
        self.ops.add_norm(embedded, None, self._layer.attention_norm, embedded)
        self.ops.add_norm(states, None, self._state_norm, normed)
        return pair
