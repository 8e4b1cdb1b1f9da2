"""One layer's feed-forward block, dense or sparse, over this rank's columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.builder import Builder
from tgi_backends.ops.interface import ExpertBiases
from tgi_backends.ops.usage import routing_of
from tgi_backends.specs.model import MlpSpec, MoeSpec


class Mlp:
    def __init__(self, builder: Builder, spec: MlpSpec, role: Callable[[str], str]) -> None:
        self._ops = ops = builder.ops
        self._activation = spec.activation
        self._inner, self._own_inner = builder.input_of(role("down"), "inner")
        inputs = (role("gate"), role("up")) if spec.gated else (role("up"),)
        self._up_updates = load_updates(builder, *inputs)
        self._down_updates = load_updates(builder, role("down"))
        if self._up_updates:  # LoRA comes between the matmul and the activation, which then cannot be fused
            self._up = builder.matrix(*inputs)
            self._before_activation = builder.buffer("before activation", len(inputs) * self._own_inner.shape[1])
        elif spec.gated:
            self._up, self._fused = builder.gated_matrix(role("gate"), role("up"), spec.activation), ops.gated_linear
        else:
            self._up, self._fused = builder.matrix(role("up"), activation=spec.activation), ops.linear
        self._down = builder.summed_matrix(role("down"))

    def forward(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        ops, tokens = self._ops, x.shape[0]
        inner = self._own_inner[:tokens]
        if self._up_updates:
            before = self._before_activation[:tokens]
            ops.linear(x, self._up, before)
            self._up_updates.add(x, adapters, before)
            ops.activate(before, self._activation, inner)
        else:
            self._fused(x, self._up, inner)
        ops.linear(self._inner[:tokens], self._down, out)
        if self._down_updates:
            self._down_updates.add(inner, adapters, out)


class SparseMlp:
    """A mixture of experts. Every rank holds a slice of each, so the load is even whatever the router picks."""

    def __init__(self, builder: Builder, moe: MoeSpec, role: Callable[[str], str]) -> None:
        self._ops = builder.ops
        self._routing = routing_of(moe, builder.vector(role("correction")) if moe.corrected else None)
        self._router = builder.matrix(role("router"))
        self._router_logits = builder.buffer("router", moe.experts, torch.float32)
        gates, ups, downs = (
            [builder.rows(role(f"experts.{expert}.{name}")) for expert in range(moe.experts)]
            for name in ("gate", "up", "down")
        )
        biases = _expert_biases(builder, moe, role) if moe.expert.biased else None
        self._experts = self._ops.pack_experts(gates, ups, downs, biases, moe.clamp)
        self._shared = SharedExpert(builder, moe.shared, lambda name: role(f"shared.{name}")) if moe.shared else None

    def forward(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        router_logits = self._router_logits[: x.shape[0]]
        self._ops.linear(x, self._router, router_logits)
        self._ops.mix_experts(x, router_logits, self._experts, self._routing, out)
        if self._shared:
            self._shared.add_to(x, adapters, out)


class SharedExpert:
    def __init__(self, builder: Builder, spec: MlpSpec, role: Callable[[str], str]) -> None:
        self._ops = builder.ops
        self._mlp = Mlp(builder, spec, role)
        self._gate = builder.matrix(role("router")) if builder.has(role("router")) else None
        self._gate_logits = builder.buffer("shared gate", 1, torch.float32)
        self._result = builder.buffer("shared", builder.spec.hidden_size)

    def add_to(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        result, gate_logits = self._result[: x.shape[0]], self._gate_logits[: x.shape[0]]
        self._mlp.forward(x, adapters, result)
        if self._gate is None:
            self._ops.add(result, out)
        else:
            self._ops.linear(x, self._gate, gate_logits)
            self._ops.add_gated(result, gate_logits, out)


def _expert_biases(builder: Builder, moe: MoeSpec, role: Callable[[str], str]) -> ExpertBiases:
    gate, up, down = (
        torch.stack([builder.vector(role(f"experts.{expert}.{name}.bias")) for expert in range(moe.experts)])
        for name in ("gate", "up", "down")
    )
    return ExpertBiases(gate, up, down if builder.is_first else down * 0)  # the all-reduce adds it once
