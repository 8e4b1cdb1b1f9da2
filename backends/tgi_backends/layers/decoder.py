"""The decoder that every family shares. A family's config and roles say which of its options apply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from tgi_backends.layers.attention import Attention, Rotation, local_heads
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.mlp import Mlp, SparseMlp
from tgi_backends.layers.network import Network
from tgi_backends.layers.parallel import Group
from tgi_backends.layers.vocabulary import Embedding, Head
from tgi_backends.ops.interface import KvCache, Step


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Mlp | SparseMlp


class Decoder(Network):
    def __init__(self, builder: Builder, group: Group, output_rows: int) -> None:
        self.config = config = builder.config
        self.ops = builder.ops
        self.group = group
        self.cached_heads = [local_heads(builder)] * config.layers
        self.adapter_count = len(builder.adapters)
        self._embedding = Embedding(builder, group)
        self._layers = [_load_layer(builder, index) for index in range(config.layers)]
        self._norm = builder.vector("norm")
        self._head = Head(builder, group, self._embedding, output_rows) if config.task == "generate" else None
        self._residual, self._wanted, self._normed, self._delta = (
            builder.buffer(name, config.hidden_size) for name in ("residual", "wanted residual", "normed", "delta")
        )
        self.outputs = self._head.logits if self._head else self._normed
        if config.beacon:
            self._beacon_embedding = builder.matrix("beacon_embed")
            self._beacon_layers = [_load_twin(builder, index, layer) for index, layer in enumerate(self._layers)]

    def forward(self, step: Step, rotation: Rotation, caches: Sequence[KvCache]) -> None:
        self.forward_body(step, rotation, caches)
        if outputs := step.output_rows.shape[0]:
            self.forward_head(step, narrows=outputs < step.token_ids.shape[0])

    def forward_body(self, step: Step, rotation: Rotation, caches: Sequence[KvCache]) -> None:
        """Up to the last layer's attention. From there on, only the output rows matter."""
        self._embedding.forward(step.token_ids, self._residual[: step.token_ids.shape[0]])
        self._run_layers(self._layers, step, rotation, caches)

    def forward_head(self, step: Step, narrows: bool) -> None:
        """The rest of the pass, for the output rows. Unless it `narrows`, those are all the rows."""
        ops, outputs, last = self.ops, step.output_rows.shape[0], self._layers[-1]
        residual = (self._wanted if narrows else self._residual)[:outputs]
        normed, delta = self._normed[:outputs], self._delta[:outputs]
        if narrows:
            ops.take_rows(self._residual, step.output_rows, residual)
        last.attention.project(step.output_rows if narrows else None, step.output_adapters, delta)
        self._feed_forward(last, step.output_adapters, residual, normed, delta)
        ops.add_norm(residual, delta, self._norm, self.config.norm_eps, normed)
        if self._head:
            self._head.forward(normed, step.output_adapters)

    def forward_beacons(self, step: Step, rotation: Rotation, caches: Sequence[KvCache]) -> None:
        """Compute the cache entries of beacons, whose token ids are 0."""
        self.ops.embed(step.token_ids, self._beacon_embedding, 0, self._residual[: step.token_ids.shape[0]])
        self._run_layers(self._beacon_layers, step, rotation, caches)

    def _run_layers(self, layers: Sequence[Layer], step: Step, rotation: Rotation, caches: Sequence[KvCache]) -> None:
        ops, eps, rows = self.ops, self.config.norm_eps, step.token_ids.shape[0]
        residual, normed, delta = self._residual[:rows], self._normed[:rows], self._delta[:rows]
        for layer, cache in zip(layers, caches, strict=True):
            ops.add_norm(residual, None if layer is layers[0] else delta, layer.attention_norm, eps, normed)
            if layer is layers[-1]:
                layer.attention.mix(normed, step, rotation, cache, attends=step.output_rows.shape[0] > 0)
            else:
                layer.attention.mix(normed, step, rotation, cache)
                layer.attention.project(None, step.adapters, delta)
                self._feed_forward(layer, step.adapters, residual, normed, delta)

    def _feed_forward(
        self, layer: Layer, adapters: Tensor | None, residual: Tensor, normed: Tensor, delta: Tensor
    ) -> None:
        """`delta` comes with this rank's part of the attention's output, and leaves with the MLP's whole output."""
        self.group.all_reduce(delta)
        self.ops.add_norm(residual, delta, layer.mlp_norm, self.config.norm_eps, normed)
        layer.mlp.forward(normed, adapters, delta)
        self.group.all_reduce(delta)


def _load_layer(builder: Builder, index: int) -> Layer:
    def role(name: str) -> str:
        return f"layers.{index}.{name}"

    moe = builder.config.moe
    return Layer(
        builder.vector(role("attention_norm")),
        Attention(builder, index, role),
        builder.vector(role("mlp_norm")),
        SparseMlp(builder, role, moe) if moe and index in moe.sparse_layers else Mlp(builder, role),
    )


def _load_twin(builder: Builder, index: int, layer: Layer) -> Layer:
    """The layer as beacons see it: with their own projection wherever the checkpoint has one."""

    def role(name: str) -> str:
        twin = f"layers.{index}.beacon.{name}"
        return twin if builder.has(twin) else f"layers.{index}.{name}"

    has_mlp = builder.has(f"layers.{index}.beacon.up")
    return replace(layer, attention=Attention(builder, index, role), mlp=Mlp(builder, role) if has_mlp else layer.mlp)
