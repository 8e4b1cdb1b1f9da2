"""The ops interface on the Triton kernels, and on torch's own matmuls where those are faster."""

import os
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_backends.ops.interface import (
    ExpertBiases,
    HeadNorm,
    Heads,
    KvCache,
    LowRank,
    Norm,
    Ops,
    Routing,
    SamplingTensors,
    Scores,
    Step,
    WeightRows,
)
from tgi_backends.ops.reference import DenseMatrix
from tgi_backends.ops.triton import embedding, fp8, latent, low_rank, rope, rowwise, sampling
from tgi_backends.ops.triton.attention import Attention
from tgi_backends.ops.triton.experts import Experts, join_experts, mix_experts
from tgi_backends.ops.triton.graphs import GraphPool
from tgi_backends.ops.triton.launch import Gpu
from tgi_backends.ops.triton.matmul import Matmul
from tgi_backends.ops.triton.tuning import Tuner
from tgi_backends.ops.triton.weights import Factor, Weight, gated, plain, stack_weight
from tgi_backends.ops.triton.workspace import Workspace
from tgi_backends.specs.model import Activation, ClampedSwiglu


class Matrix(NamedTuple):
    matmuls: tuple[Matmul, ...]  # one for each run of parts that share a layout
    unfused: Activation | None = None  # still to be applied, where a gate and its `up` cannot share a kernel


class TritonOps(Ops[Matrix, Experts]):
    name = "triton"
    captures_buckets = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu | None = None) -> None:
        super().__init__(device, dtype)
        # Triton 3.9 warns unless told whether to fuse multiplies with adds, and later releases stop doing it.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        self._gpu = gpu or Gpu.of(device)
        self.workspace = Workspace(device)
        self.tuner = Tuner(device)
        self._attention = Attention(self._gpu, self.workspace, self.tuner)
        self._graphs = GraphPool(device) if device.type == "cuda" else None

    def pack(
        self, parts: Sequence[WeightRows], bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        runs = [list(run) for _, run in groupby(parts, key=lambda part: part.layout)]
        weights = [self._stack(run) for run in runs]
        biases = self._split_bias(bias, [len(weight.data) for weight in weights])
        matmuls = (
            self._matmul(
                plain(weight, bias, activation), DenseMatrix(weight.data, bias) if weight.scales is None else None
            )
            for weight, bias in zip(weights, biases, strict=True)
        )
        return Matrix(tuple(matmuls))

    def pack_gated(
        self, gate: WeightRows, up: WeightRows, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Matrix:
        if not _same_order(gate, up) or (gate.block_format is None) != (up.block_format is None):
            return self.pack([gate, up], bias)._replace(unfused=activation)
        bias = None if bias is None else bias.to(self.dtype)
        dense = None if gate.block_format else DenseMatrix(self._stack([gate, up]).data, bias)
        first, second = map(Weight, dense.weight.chunk(2)) if dense else (self._stack([gate]), self._stack([up]))
        factor = gated(first, second, activation, *self._split_bias(bias, [gate.rows, up.rows]))
        return Matrix((self._matmul(factor, dense),))

    def pack_experts(
        self,
        gates: Sequence[WeightRows],
        ups: Sequence[WeightRows],
        downs: Sequence[WeightRows],
        biases: ExpertBiases | None = None,
        clamp: ClampedSwiglu | None = None,
    ) -> Experts:
        gate, up, down = map(self._stack, (gates, ups, downs))
        # Experts of mixed formats are widened, and lose their order.
        fused = all(map(_same_order, gates, ups)) and (gate.order is None) == (up.order is None)
        return join_experts(gate, up, down, biases, clamp, fused)

    def pack_low_rank(self, updates: Sequence[LowRank]) -> low_rank.StackedUpdates:
        return low_rank.stack_updates(updates, self.dtype, self.device)

    def embed(self, token_ids: Tensor, matrix: Matrix, first_id: int, out: Tensor) -> None:
        embedding.embed(token_ids, matrix.matmuls[0].factor.weight, first_id, out)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        rowwise.take_rows(x, rows, out)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        rowwise.add_norm(residual, delta, norm, out)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None, clip: float | None = None) -> None:
        rowwise.scale(x, factor, soft_cap, clip)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        widths = [len(matmul.factor.weight.data) for matmul in matrix.matmuls]
        for matmul, columns in zip(matrix.matmuls, out.split(widths, dim=1), strict=True):
            matmul(x, columns)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if matrix.unfused is None:
            matrix.matmuls[0](x, out)
        else:
            gate_up = self.workspace.take("gate and up", x.dtype, len(x), 2 * out.shape[1])
            self.linear(x, matrix, gate_up)
            self.activate(gate_up, matrix.unfused, out)

    def add_low_rank(self, x: Tensor, adapters: Tensor, updates: low_rank.StackedUpdates, out: Tensor) -> None:
        low_rank.add_low_rank(x, adapters, updates, out, self.workspace)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        rowwise.activate(x.split(out.shape[1], dim=1), activation, out)

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, routing: Routing, out: Tensor) -> None:
        mix_experts(x, router_logits, experts, routing, out, self._gpu, self.workspace)

    def add_gated(self, x: Tensor, gate_logits: Tensor | None, out: Tensor) -> None:
        rowwise.add_gated(x, gate_logits, out)

    def rope_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        slots: Tensor,
        cache: KvCache,
        heads: Heads,
        norm: HeadNorm | None,
        interleaved: bool = False,
    ) -> None:
        if heads.rotary:
            assert rotation is not None
            latent.store_latents(qkv, rotation, slots, cache, heads, interleaved)
            return
        rope.rope_store(qkv, rotation, slots, cache, heads, norm, interleaved)

    def attend(self, qkv: Tensor, step: Step, cache: KvCache, heads: Heads, scores: Scores, out: Tensor) -> None:
        self._attention.attend(qkv, step, cache, heads, scores, out)

    def sample(self, logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
        sampling.sample(logits, params, token_ids, logprobs)

    def tune(self) -> None:
        self.tuner.tune()

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return forward if self._graphs is None else self._graphs.capture(forward)

    def _stack(self, parts: Sequence[WeightRows]) -> Weight:
        return stack_weight(parts, self.dtype, self.device, self._gpu.capability >= fp8.FIRST_CAPABILITY)

    def _matmul(self, factor: Factor, dense: DenseMatrix | None) -> Matmul:
        return Matmul(factor, dense, self._gpu, self.workspace, self.tuner)

    def _split_bias(self, bias: Tensor | None, sizes: list[int]) -> tuple[Tensor | None, ...]:
        return (None,) * len(sizes) if bias is None else bias.to(self.dtype).split(sizes)


def _same_order(first: WeightRows, second: WeightRows) -> bool:
    return first.layout[1] == second.layout[1]
