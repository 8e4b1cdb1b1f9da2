"""The one decoder, composed from a model's spec."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tgi_backends.layers.builder import Builder
from tgi_backends.layers.cross_attention import CrossAttention
from tgi_backends.layers.layer import Layer, load_layers
from tgi_backends.layers.network import Network
from tgi_backends.layers.parallel import Group
from tgi_backends.layers.positions import Angles
from tgi_backends.layers.replacements import add_norm, load_norm
from tgi_backends.layers.vocabulary import Embedding, Head
from tgi_backends.ops.interface import KvCache, Norm, Step


class Decoder(Network):
    """Each block leaves its output in `delta`, and the next norm adds that to the residual stream."""

    def __init__(self, builder: Builder, group: Group, output_rows: int) -> None:
        self.spec = spec = builder.spec
        self.ops = builder.ops
        self.group = group
        self.ropes = spec.ropes
        self.takes_adapters = bool(builder.adapters) or builder.loads_adapters
        self.adapted_matrices = builder.adapted_matrices
        self._embedding = Embedding(builder, group)
        self.layers = load_layers(builder, "layers", spec.layers)
        self.cached_heads = [layer.attention.heads for layer in self.layers if layer.mlp]
        if spec.encoder:
            self._encoder = load_layers(builder, "encoder.layers", spec.encoder.layers)
            self._encoder_norm = load_norm(builder, "encoder.norm", spec.final_norm)
        self._norm = load_norm(builder, "norm", spec.final_norm)
        self._head = Head(builder, group, self._embedding, output_rows) if spec.task == "generate" else None
        self.residual, self._wanted, self._normed, self._delta = (
            builder.buffer(name, spec.hidden_size) for name in ("residual", "wanted residual", "normed", "delta")
        )
        if any(layer.parallel for layer in spec.layers):
            self._beside = builder.buffer("parallel delta", spec.hidden_size)
        self._wanted_gates = builder.buffer("wanted gates", 1, torch.float32)
        self.outputs = self._head.logits if self._head else self._normed
        self.final_states = self._normed  # of the last step's output rows, after the final norm
        self._kept_inputs: dict[int, tuple[Tensor, Tensor]] = {}  # by the layer's `id`: every row, and their copies

    def keep_layer_inputs(self, indices: Sequence[int]) -> Tensor:
        """A buffer for what enters these layers, side by side, for each token of a step. Passes must be made anew."""
        rows = torch.arange(len(self.residual), dtype=torch.int32, device=self.residual.device)
        kept = self.residual.new_zeros(len(rows), len(indices) * self.spec.hidden_size)
        for index, columns in zip(indices, kept.split(self.spec.hidden_size, 1), strict=True):
            self._kept_inputs[id(self.layers[index])] = rows, columns
        return kept

    def forward(self, step: Step, angles: Angles, caches: Sequence[KvCache]) -> None:
        self.forward_body(step, angles, caches)
        if outputs := step.output_rows.shape[0]:
            self.forward_head(step, narrows=outputs < step.token_ids.shape[0])

    def vocabulary_matrix(self, role: str) -> Any:
        """This rank's share of "embed" or "head"."""
        return self._head.matrix if self._head and role == "head" else self._embedding.matrix

    def forward_memory(self, step: Step, caches: Sequence[KvCache]) -> None:
        """For images' features or an encoder's input: store the keys and values that cross-attention reads."""
        memory = self._encode(step, caches[0]) if self.spec.encoder else step.features
        assert memory is not None
        for layer in self.layers:
            if isinstance(layer.attention, CrossAttention):
                layer.attention.store(memory, step, caches[layer.cache_index])

    def _encode(self, step: Step, scratch: KvCache) -> Tensor:
        """A layer's keys and values are needed only within that layer, so all use the same cache."""
        residual, normed, delta = (each[: len(step.slots)] for each in (self.residual, self._normed, self._delta))
        pending = self._embedding.forward(step, residual, delta)
        for layer in self._encoder:
            x = self._input(residual, pending, layer.attention_norm, step.adapters, normed)
            layer.attention.mix(x, step, {}, scratch)
            layer.attention.project(None, step.adapters, delta)
            self._feed_forward(layer, step.adapters, None, residual, normed, delta)
            pending = delta
        return self._input(residual, pending, self._encoder_norm, step.adapters, normed)

    def forward_body(self, step: Step, angles: Angles, caches: Sequence[KvCache]) -> None:
        """Up to the last layer's attention. From there on, only the tokens whose outputs are wanted matter."""
        tokens = step.token_ids.shape[0]
        pending = self._embedding.forward(step, self.residual[:tokens], self._delta[:tokens])
        self.run_layers(self.layers, step, angles, caches, pending)

    def forward_head(self, step: Step, narrows: bool) -> None:
        """The rest of the pass, for the step's output rows. Unless it `narrows`, those are all its tokens."""
        ops, outputs, last = self.ops, step.output_rows.shape[0], self.layers[-1]
        residual = (self._wanted if narrows else self.residual)[:outputs]
        normed, delta = self._normed[:outputs], self._delta[:outputs]
        if narrows:
            ops.take_rows(self.residual, step.output_rows, residual)
        last.attention.project(step.output_rows if narrows else None, step.output_adapters, delta)
        gates = step.reads_memory
        if narrows and gates is not None and last.spec.mlp_needs_memory:
            ops.take_rows(gates, step.output_rows, gates := self._wanted_gates[:outputs])
        self._feed_forward(last, step.output_adapters, gates, residual, normed, delta)
        add_norm(ops, residual, delta, self._norm, step.output_adapters, normed)
        if self._head:
            self._head.forward(normed, step.output_adapters)

    def run_layers(
        self, layers: Sequence[Layer], step: Step, angles: Angles, caches: Sequence[KvCache], pending: Tensor | None
    ) -> None:
        """From `residual + pending` up to the last layer's attention."""
        tokens = step.token_ids.shape[0]
        residual, normed, delta = self.residual[:tokens], self._normed[:tokens], self._delta[:tokens]
        for layer in layers:
            cache = caches[layer.cache_index]
            x = self._input(
                residual, pending if layer is layers[0] else delta, layer.attention_norm, step.adapters, normed
            )
            if kept := self._kept_inputs.get(id(layer)):
                self.ops.take_rows(residual, kept[0][:tokens], kept[1][:tokens])
            if layer is layers[-1]:
                layer.attention.mix(x, step, angles, cache, attends=step.output_rows.shape[0] > 0)
            else:
                layer.attention.mix(x, step, angles, cache)
                layer.attention.project(None, step.adapters, delta)
                self._feed_forward(layer, step.adapters, step.reads_memory, residual, normed, delta)

    def _feed_forward(
        self,
        layer: Layer,
        adapters: Tensor | None,
        gates: Tensor | None,
        residual: Tensor,
        normed: Tensor,
        delta: Tensor,
    ) -> None:
        """`delta` comes with this rank's part of the attention's output, and leaves with the MLP's whole output."""
        if layer.mlp is None:
            self._complete(delta, layer.attention_output_norm, layer.spec.residual_scale)
            return
        if layer.spec.parallel:  # one all-reduce serves both
            beside = self._beside[: len(delta)]
            layer.mlp.forward(self._input(residual, None, layer.mlp_norm, adapters, normed), adapters, beside)
            self.ops.add(beside, delta)
        else:
            self._complete(delta, layer.attention_output_norm, layer.spec.residual_scale)
            layer.mlp.forward(self._input(residual, delta, layer.mlp_norm, adapters, normed), adapters, delta)
        self._complete(delta, layer.mlp_output_norm, layer.spec.residual_scale)
        if layer.spec.mlp_needs_memory:
            self.ops.add_gated(delta, gates, residual)
            self.ops.scale(delta, 0)

    def _input(
        self, residual: Tensor, delta: Tensor | None, norm: Norm | None, adapters: Tensor | None, normed: Tensor
    ) -> Tensor:
        """Add the last block's output to the residual stream, and give the next block's input."""
        if norm:
            add_norm(self.ops, residual, delta, norm, adapters, normed)
        elif delta is not None:
            self.ops.add(delta, residual)
        return normed if norm else residual

    def _complete(self, delta: Tensor, norm: Norm | None, scale: float) -> None:
        self.group.all_reduce(delta)
        if norm:
            self.ops.add_norm(delta, None, norm, delta)
        if scale != 1:
            self.ops.scale(delta, scale)
