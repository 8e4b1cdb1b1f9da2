"""The interface between the model and its kernels.

Activations are 2-D tensors of `Ops.activation_dtype`, a row for each token. Rows are contiguous, any distance apart.
Every op writes into a buffer that the caller owns and reads nothing back to the host, so a pass can be replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tgi_backends.specs.model import Activation, ClampedSwiglu, Scoring, Temperature

Matrix = TypeVar("Matrix")
Experts = TypeVar("Experts")

KV_DTYPES = {"int8": torch.int8, "fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_WEIGHTS_PER_READ = 1 << 21


@dataclass(frozen=True)
class WeightRows:
    """A `[rows, columns]` weight that is read a few rows at a time, so that loading never holds it twice."""

    rows: int
    columns: int
    # `read(start, stop)` gives those rows on the CPU: floats of any width, or with a `block_format` their raw bytes.
    read: Callable[[int, int], Tensor]
    block_format: str | None = None  # a GGUF block type such as "Q8_0", or one of `GROUP_FORMATS`
    # For blocks whose columns are permuted or padded: each position's own column, or -1 for padding. int32, on the CPU.
    order: Tensor | None = None

    @property
    def held_columns(self) -> int:
        return self.columns if self.order is None else len(self.order)

    @property
    def layout(self) -> tuple[str | None, bytes | None]:
        """Equal for weights that can be stacked into one."""
        return self.block_format, None if self.order is None else self.order.numpy().tobytes()

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Yield `(first row, rows)` in order. Every first row is a multiple of `multiple`."""
        count = max(_WEIGHTS_PER_READ // (self.columns * multiple), 1) * multiple
        for start in range(0, self.rows, count):
            yield start, self.read(start, min(start + count, self.rows))


@dataclass(frozen=True)
class LowRank:
    """One adapter adds `x @ down.T @ up.T` to a matmul's columns from `first_output` on. Float32, on the CPU."""

    adapter: int  # from 1; tokens of the base model have 0
    first_output: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads. Its query head h reads its KV head `(h + offset) // group`.

    A row of `qkv` holds the queries, the keys and the values. In latent attention the one KV head has a latent, which
    is both its key and its value. The key and each query then have `rotary` more channels, and only those are rotated.
    Such a row holds the queries, the latent, the rotary key, and the queries' rotary channels.
    """

    query: int
    kv: int
    size: int
    group: int
    offset: int = 0  # above 0 when the rank's share begins inside a group
    rotary: int = 0  # above 0 for latent attention

    @property
    def qkv_width(self) -> int:
        return (self.query + 1) * (self.size + self.rotary) if self.rotary else (self.query + 2 * self.kv) * self.size

    @property
    def slot_shape(self) -> tuple[int, int]:
        """Of one token in `KvCache.data`."""
        return (1, self.size + self.rotary) if self.rotary else (2 * self.kv, self.size)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with `centred` LayerNorm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centred: bool = False


@dataclass(frozen=True)
class Scores:
    """How query-key products become attention scores, in the order of these fields."""

    scale: float
    soft_cap: float | None = None  # cap * tanh(score / cap)
    slopes: Tensor | None = None  # ALiBi's, float32, one for each query head
    window: int | None = None  # a token sees itself and the `window - 1` before it
    chunk: int | None = None  # a token sees only those with the same `position // chunk`; never with a window
    sinks: Tensor | None = None  # float32, one for each query head: one more score in the softmax, with no value
    temperature: Temperature | None = None  # counts as part of `scale`
    # float32 [query heads, 2 * reach + 1], added by the key's position less the query's, clamped to within `reach`.
    relative_bias: Tensor | None = None
    # int32 [tokens, 2], in place of the causal mask: the first position that a token sees, and the one after the last.
    # A window narrows that. Positions between those that a sequence's tokens see must be in the cache too.
    # A token that sees nothing gets zeros. Never with sinks.
    visible: Tensor | None = None


@dataclass(frozen=True)
class HeadNorm:
    """RMSNorm, or with `centred` LayerNorm, of each query and key head before the rotation."""

    query_weight: Tensor  # [head size], or [heads, head size] if each head has its own
    key_weight: Tensor
    eps: float
    centred: bool = False


@dataclass(frozen=True)
class Routing:
    """How a token's router logits pick its experts and their weights, in the order of these fields.

    PhiMoE's "sparsemixer" is apart. It picks the best logits in turn, and weights each by a softmax over those that
    are not picked yet and are near it: (best - logit) / max(|logit|, best) is at most 2 * `jitter`.
    """

    top_k: int
    scoring: Scoring = "softmax"
    correction: Tensor | None = None  # float32 [experts], added to the scores for picking but not for weighting
    # Experts lie in equal groups, and only the best groups' can be picked. A group counts its best score, or with a
    # `correction` the sum of its best two.
    groups: int = 1
    groups_kept: int = 1
    normalise: bool = False  # the picked scores are made to sum to one
    scale: float = 1.0
    scales_inputs: bool = False  # the weight multiplies an expert's input, not its output
    jitter: float = 0.0


@dataclass(frozen=True)
class ExpertBiases:
    """Float32 on the device, with a row for each expert."""

    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values. Each implementation chooses the strides."""

    data: Tensor  # [slots, 2 x KV heads, head size], keys first
    scales: Tensor | None = None  # of integers: float32 [slots, 2 x KV heads]; for int8, max abs / 127
    # With so many channels, `data` is [slots, 1, latent and rotary key]. Each has a scale, as their sizes differ a lot.
    rotary: int = 0

    @classmethod
    def empty(cls, slots: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> "KvCache":
        data = torch.empty(slots, *heads.slot_shape, dtype=dtype, device=device)
        scales = data.new_empty(slots, 2 * heads.kv, dtype=torch.float32) if dtype == torch.int8 else None
        return cls(data, scales, heads.rotary)


@dataclass(frozen=True)
class Step:
    """The tokens of one forward pass, sequence after sequence, one row each. Tensors are int32 on the device.

    A sequence's n new tokens are the last n in its cache. Masks, windows and ALiBi count in cached tokens.

    So that one CUDA graph serves many steps, a step may be padded: it may end in sequences with no tokens, new or
    cached, and rows from `row_starts[-1]` on belong to no sequence. Those rows may hold anything, and harm no other.
    """

    token_ids: Tensor  # [tokens]
    slots: Tensor  # [tokens] where each token's key and value go
    row_starts: Tensor  # [sequences + 1] where each sequence's tokens begin
    cache_lengths: Tensor  # [sequences], this step's tokens included
    table_rows: Tensor  # [sequences] each sequence's row of `slot_table`
    slot_table: Tensor  # [any, longest sequence] each cached token's slot: a block table with blocks of one token
    output_rows: Tensor  # [outputs] the tokens whose logits are wanted, ascending
    decode_count: int  # the first so many sequences have exactly one new token; later ones may too
    longest_query: int  # no sequence has more new tokens
    # For the layers, not the kernels.
    positions: Tensor | None = None  # [tokens]
    prompt_lengths: Tensor | None = None  # [tokens]
    adapters: Tensor | None = None  # [tokens], if any are loaded
    output_adapters: Tensor | None = None  # [outputs]
    # Only for a model with images or an encoder: see models/layout.py.
    features: Tensor | None = None  # [tokens, width], zeros for text
    visible: Tensor | None = None  # [tokens, 2], for `Scores`
    memory_visible: Tensor | None = None  # the same for cross-attention
    reads_memory: Tensor | None = None  # [tokens, 1] float32 gate logits
    axes: Tensor | None = None  # [tokens, 3]
    windowed: "Step | None" = None  # the same with the slots of windowed layers, if those have their own


@dataclass(frozen=True)
class SamplingTensors:
    """How to pick a token from each row of logits."""

    # float32 [rows, 5]: temperature (0 takes the argmax and no filter), top_k (0 is off), top_p, typical_p, min_p
    settings: Tensor
    noise_keys: Tensor  # int32 [rows, 2]; see `reference_sampling.exponential_noise`
    any_sampled: bool


class Ops(ABC, Generic[Matrix, Experts]):
    """Kernels for one device and weight type. Norm weights and biases are float32 tensors on the device."""

    name: str
    # Capturing is cheap enough to do for every shape of step, so none needs padding to a bucket.
    captures_any_shape = False
    # No op reads a tensor on the host, so a capture stays right when lengths change, and steps can be padded.
    captures_buckets = False
    float_kv_format: str | None = None  # the format that keeps the KV cache as floats, if by default it is not
    threads = 1  # in the implementation's own pool, if it has one

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.fallbacks: Mapping[str, str] = {}  # each kernel that failed its self-check, and what runs instead

    @property
    def recorder(self) -> "Ops[Any, Any]":
        """The implementation that captures a pass: this one, unless it wraps others."""
        return self

    @abstractmethod
    def pack(
        self, parts: Sequence[WeightRows], bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        """Stack `parts`, whose formats may differ, for `linear` and `embed`. Floats become `self.dtype`."""

    @abstractmethod
    def pack_gated(
        self, gate: WeightRows, up: WeightRows, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Matrix:
        """Prepare two matrices for `gated_linear`. `bias` is the gate's followed by `up`'s."""

    @abstractmethod
    def pack_experts(
        self,
        gates: Sequence[WeightRows],
        ups: Sequence[WeightRows],
        downs: Sequence[WeightRows],
        biases: ExpertBiases | None = None,
        clamp: ClampedSwiglu | None = None,
    ) -> Experts:
        """Prepare one sparse layer for `mix_experts`."""

    def pack_by_head(self, weights: Tensor) -> Any:
        """Prepare floats of `[heads, outputs, inputs]`, on the CPU, for `linear_by_head`."""
        return weights.to(self.device, self.dtype).contiguous()

    @abstractmethod
    def pack_low_rank(self, updates: Sequence[LowRank]) -> Any:
        """Prepare all adapters' changes to one matrix for `add_low_rank`."""

    def allocate_cache(self, slots: int, heads: Heads, kv_format: str | None = None) -> KvCache:
        """Make one layer's cache, in `self.dtype` or one of `KV_DTYPES`. Unwritten slots may hold anything."""
        return KvCache.empty(slots, heads, KV_DTYPES[kv_format] if kv_format else self.dtype, self.device)

    @abstractmethod
    def embed(self, token_ids: Tensor, matrix: Matrix, first_id: int, out: Tensor) -> None:
        """Look up row `id - first_id` of a one-part matrix; ids that belong to another rank give zeros."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """out = x[rows]."""

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        """residual += delta, then out = norm(residual). With no `delta`, `out` may be `residual` itself."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None, clip: float | None = None) -> None:
        """x *= factor, then x = soft_cap * tanh(x / soft_cap), then x is clamped to within `clip` of zero.

        `x` may be float32 whatever the activations are.
        """

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = activation(x @ matrix.T + bias). `out` may be float32 whatever the activations are."""

    def logits(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """`linear` for the last matmul of a pass, where rounding `x` would show most."""
        self.linear(x, matrix, out)

    def linear_by_head(self, x: Tensor, matrices: Any, out: Tensor) -> None:
        """Each head's columns of `out` = its columns of `x` @ its matrix.T."""
        x, out = (each.unflatten(1, (len(matrices), -1)).transpose(0, 1) for each in (x, out))
        torch.bmm(x, matrices.mT, out=out)

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = activation(gate(x)) * up(x)."""

    @abstractmethod
    def add_low_rank(self, x: Tensor, adapters: Tensor, updates: Any, out: Tensor) -> None:
        """Add to each token of `out` the updates of its own adapter, whose number is in the int32 `adapters`."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(x); or, if `x` is twice as wide, activation(its first half) * its second half."""

    @abstractmethod
    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, routing: Routing, out: Tensor) -> None:
        """out = the weighted sum of the experts that each token's float32 `router_logits` pick."""

    @abstractmethod
    def add_gated(self, x: Tensor, gate_logits: Tensor | None, out: Tensor) -> None:
        """out += sigmoid(gate_logits) * x, for float32 `gate_logits` of one column. With none, out += x."""

    def add(self, x: Tensor, out: Tensor) -> None:
        self.add_gated(x, None, out)

    @abstractmethod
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
        """Rotate the queries of `qkv` in place and store its rotated keys and its values, leaving those unchanged.

        `rotation` is float32 `[tokens, n]`, cosines then sines, for each head's first n channels. It rotates the pairs
        (i, i + n / 2), or if `interleaved` the pairs (2i, 2i + 1).
        """

    @abstractmethod
    def attend(self, qkv: Tensor, step: Step, cache: KvCache, heads: Heads, scores: Scores, out: Tensor) -> None:
        """Attention of the queries of `qkv` over the cache, which is causal unless `scores` says what is visible.

        Entries of the slot table that none of a sequence's new tokens can see may hold anything, and must not be read.
        """

    @abstractmethod
    def sample(self, logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
        """Pick an int32 token for each row of float32 `logits`, and give its logprob after all filters.

        Sampled rows are left as (logit - best) / temperature, with filtered tokens at minus infinity.
        A row that holds a NaN or no finite value gives a valid id and a NaN logprob.
        """

    def tune(self) -> None:
        """Choose the fastest kernel for each shape that has run so far. Call it before capturing."""
        return

    def collective(self, call: Callable[[], object]) -> None:
        """Run a `torch.distributed` call at this point of the pass."""
        call()

    def run(self, forward: Callable[[], None]) -> None:
        """Run a function that calls only these ops, once."""
        forward()

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Return a call that repeats `forward` on the same buffers with their new contents. May run it once."""
        return forward
