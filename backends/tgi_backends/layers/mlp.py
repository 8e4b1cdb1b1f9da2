"""One layer's feed-forward block, dense or sparse, over this rank's columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.builder import Builder
from tgi_backends.specs.model import MoeConfig


class Mlp:
    def __init__(self, builder: Builder, role: Callable[[str], str]) -> None:
        self._ops = builder.ops
        self._inner, self._own_inner = builder.input_of(role("down"), "inner")
        self._gate_up_updates = load_updates(builder, role("gate"), role("up"))
        self._down_updates = load_updates(builder, role("down"))
        if self._gate_up_updates:  # they come between the matmul and the gate, which then cannot be fused
            self._gate_up = builder.matrix(role("gate"), role("up"))
            self._ungated = builder.buffer("ungated", 2 * self._own_inner.shape[1])
        else:
            self._gate_up = builder.gated_matrix(role("gate"), role("up"))
        self._down = builder.summed_matrix(role("down"))

    def forward(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        ops, rows = self._ops, x.shape[0]
        inner = self._own_inner[:rows]
        if self._gate_up_updates:
            ungated = self._ungated[:rows]
            ops.linear(x, self._gate_up, ungated)
            self._gate_up_updates.add(x, adapters, ungated)
            ops.silu_multiply(ungated, inner)
        else:
            ops.gated_linear(x, self._gate_up, inner)
        ops.linear(self._inner[:rows], self._down, out)
        if self._down_updates:
            self._down_updates.add(inner, adapters, out)


class SparseMlp:
    """Every rank holds a slice of every expert, so the load is even whatever the router picks."""

    def __init__(self, builder: Builder, role: Callable[[str], str], moe: MoeConfig) -> None:
        self._ops = builder.ops
        self._moe = moe
        self._router = builder.matrix(role("router"))
        self._router_logits = builder.buffer("router", moe.experts, torch.float32)
        gates, ups, downs = (
            [builder.rows(role(f"experts.{expert}.{name}")) for expert in range(moe.experts)]
            for name in ("gate", "up", "down")
        )
        self._experts = self._ops.pack_experts(gates, ups, downs)
        self._shared = SharedExpert(builder, role) if moe.shared_expert_size else None

    def forward(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        moe, router_logits = self._moe, self._router_logits[: x.shape[0]]
        self._ops.linear(x, self._router, router_logits)
        self._ops.mix_experts(x, router_logits, self._experts, moe.experts_per_token, moe.normalise_top_k, out)
        if self._shared:
            self._shared.add_to(x, adapters, out)


class SharedExpert:
    def __init__(self, builder: Builder, role: Callable[[str], str]) -> None:
        self._ops = builder.ops
        self._mlp = Mlp(builder, lambda name: role(f"shared.{name}"))
        self._gate = builder.matrix(role("shared_gate"))
        self._gate_logits = builder.buffer("shared gate", 1, torch.float32)
        self._result = builder.buffer("shared", builder.config.hidden_size)

    def add_to(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        result, gate_logits = self._result[: x.shape[0]], self._gate_logits[: x.shape[0]]
        self._mlp.forward(x, adapters, result)
        self._ops.linear(x, self._gate, gate_logits)
        self._ops.add_gated(result, gate_logits, out)
