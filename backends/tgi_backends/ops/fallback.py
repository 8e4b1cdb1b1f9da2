"""Ops in which each kernel that failed its self-check is replaced, and all others stay as they are."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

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
from tgi_backends.ops.usage import kernel_name
from tgi_backends.specs.model import Activation, ClampedSwiglu

# The reference versions of these ops read tensors on the host, which a CUDA graph cannot replay.
_HOST_READERS = ("attend", "mix_experts")


class Checked(NamedTuple):
    ops: Ops[Any, Any]
    failed: Collection[str] = ()  # names of kernels


class Packed(NamedTuple):
    """Weights can only be used by the implementation that packed them."""

    owner: Ops[Any, Any]
    weights: Any


class FallbackOps(Ops[Packed, Packed]):
    """Each call goes to the first of `chain` whose kernel passed. The last must cover all that the others do not."""

    def __init__(self, chain: Sequence[Checked], embedding_rows: Collection[int]) -> None:
        main, failed = chain[0]
        super().__init__(main.device, main.dtype)
        self._main, self._chain = main, chain
        self._embedding_rows = embedding_rows
        self.name, self.threads, self.activation_dtype = main.name, main.threads, main.activation_dtype
        self.fallbacks = {name: self._owner([name]).name for name in sorted(failed)}
        self.captures_any_shape = main.captures_any_shape
        self.captures_buckets = main.captures_buckets and not any(name.startswith(_HOST_READERS) for name in failed)

    @property
    def recorder(self) -> Ops[Any, Any]:
        return self._main

    def pack(
        self, parts: Sequence[WeightRows], bias: Tensor | None = None, activation: Activation | None = None
    ) -> Packed:
        may_embed = len(parts) == 1 and parts[0].rows in self._embedding_rows
        owner = self._owner(_names("linear", parts) + (_names("embed", parts) if may_embed else []))
        return Packed(owner, owner.pack(parts, bias, activation))

    def pack_gated(
        self, gate: WeightRows, up: WeightRows, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Packed:
        owner = self._owner(_names("gated_linear", [gate, up]))
        return Packed(owner, owner.pack_gated(gate, up, bias, activation))

    def pack_experts(
        self,
        gates: Sequence[WeightRows],
        ups: Sequence[WeightRows],
        downs: Sequence[WeightRows],
        biases: ExpertBiases | None = None,
        clamp: ClampedSwiglu | None = None,
    ) -> Packed:
        owner = self._owner(_names("mix_experts", [*gates, *ups, *downs]))
        return Packed(owner, owner.pack_experts(gates, ups, downs, biases, clamp))

    def pack_by_head(self, weights: Tensor) -> Any:
        return self._owner(["linear_by_head"]).pack_by_head(weights)

    def pack_low_rank(self, updates: Sequence[LowRank]) -> Any:
        return self._owner(["add_low_rank"]).pack_low_rank(updates)

    def allocate_cache(self, slots: int, heads: Heads, kv_format: str | None = None) -> KvCache:
        return self._main.allocate_cache(slots, heads, kv_format)

    def embed(self, token_ids: Tensor, matrix: Packed, first_id: int, out: Tensor) -> None:
        self._call(matrix.owner, "embed", token_ids, matrix.weights, first_id, out)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._route("take_rows", x, rows, out)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        self._route("add_norm", residual, delta, norm, out)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None, clip: float | None = None) -> None:
        self._route("scale", x, factor, soft_cap, clip)

    def linear(self, x: Tensor, matrix: Packed, out: Tensor) -> None:
        self._call(matrix.owner, "linear", x, matrix.weights, out)

    def logits(self, x: Tensor, matrix: Packed, out: Tensor) -> None:
        self._call(matrix.owner, "logits", x, matrix.weights, out)

    def linear_by_head(self, x: Tensor, matrices: Any, out: Tensor) -> None:
        self._route("linear_by_head", x, matrices, out)

    def gated_linear(self, x: Tensor, matrix: Packed, out: Tensor) -> None:
        self._call(matrix.owner, "gated_linear", x, matrix.weights, out)

    def add_low_rank(self, x: Tensor, adapters: Tensor, updates: Any, out: Tensor) -> None:
        self._route("add_low_rank", x, adapters, updates, out)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._route("activate", x, activation, out)

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Packed, routing: Routing, out: Tensor) -> None:
        self._call(experts.owner, "mix_experts", x, router_logits, experts.weights, routing, out)

    def add_gated(self, x: Tensor, gate_logits: Tensor | None, out: Tensor) -> None:
        self._route("add_gated", x, gate_logits, out)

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
        self._route("rope_store", qkv, rotation, slots, cache, heads, norm, interleaved)

    def attend(self, qkv: Tensor, step: Step, cache: KvCache, heads: Heads, scores: Scores, out: Tensor) -> None:
        self._route("attend", qkv, step, cache, heads, scores, out)

    def sample(self, logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
        self._route("sample", logits, params, token_ids, logprobs)

    def tune(self) -> None:
        self._main.tune()

    def collective(self, call: Callable[[], object]) -> None:
        self._main.collective(call)

    def run(self, forward: Callable[[], None]) -> None:
        self._main.run(forward)

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return self._main.capture(forward) if self.captures_any_shape or self.captures_buckets else forward

    def _owner(self, names: Sequence[str]) -> Ops[Any, Any]:
        return next(ops for ops, failed in self._chain if not any(name in failed for name in names))

    def _route(self, op: str, *arguments: object) -> None:
        self._call(self._owner([op]), op, *arguments)

    def _call(self, owner: Ops[Any, Any], op: str, *arguments: object) -> None:
        call = partial(getattr(owner, op), *arguments)
        if owner is self._main:
            call()
        else:  # a recorded pass returns to Python at this point, as it does for a collective
            self._main.collective(call)


def _names(op: str, parts: Iterable[WeightRows]) -> list[str]:
    return [kernel_name(op, part.block_format) for part in parts]
