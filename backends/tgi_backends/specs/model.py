"""A model as data: what each layer computes, whatever its family or file format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tgi_backends.specs.cache import CachePolicy, CacheSpec
from tgi_backends.specs.positions import Learned, Positions, Rope
from tgi_backends.specs.vision import VisionSpec

DtypeName = Literal["float32", "float16", "bfloat16"]
Task = Literal["generate", "embed"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Scoring = Literal["softmax", "sigmoid", "sparsemixer"]


class Temperature(NamedTuple):
    """The scores of a query at `position` are multiplied by 1 + rate * log(1 + (position + 1) // period)."""

    period: int
    rate: float


class ClampedSwiglu(NamedTuple):
    """gate * sigmoid(alpha * gate) * (up + 1), with `gate` at most `limit` and `up` within `limit` of zero."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centred: bool = False  # LayerNorm, which subtracts the mean; otherwise RMSNorm
    biased: bool = False
    offset: float = 0.0  # added to the stored weight
    weighted: bool = True


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention (MLA): every head's key and value are projections of one short vector, the latent.

    Each key ends in the same few rotated channels, the rotary key. Together they count as one KV head.
    """

    rank: int  # the latent's size
    rotary: int  # how many of the `head_dim` channels of a query or key are rotated
    value_dim: int
    query_rank: int | None  # if the queries too are projected from a short vector
    norm: NormSpec  # of both short vectors


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    positions: Positions
    scale: float  # multiplies each query-key product
    window: int | None = None  # a token sees itself and the `window - 1` before it
    soft_cap: float | None = None  # scores become cap * tanh(score / cap)
    qk_norm: NormSpec | None = None  # of the queries and of the keys, before the rotation
    biased: str = ""  # which of the projections q, k, v and o
    # "head": every head alone, with the same weight. "each head": with a weight of its own. "all heads": as one vector.
    qk_norm_over: Literal["head", "each head", "all heads"] = "head"
    clip: float | None = None  # q, k and v are clamped to within this of zero
    chunk: int | None = None  # positions are cut into chunks of this size, and a token sees only its own
    sinks: bool = False  # each head has a learned score that joins the softmax and has no value
    temperature: Temperature | None = None
    latent: LatentSpec | None = None
    memory_size: int = 0  # above 0 for cross-attention, whose keys and values come from a memory of this width


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: Activation = "silu"
    gated: bool = True  # down(activation(gate(x)) * up(x)), or else down(activation(up(x)))
    biased: bool = False


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts: a router picks a few MLPs for each token."""

    experts: int
    experts_per_token: int
    expert: MlpSpec
    normalise_top_k: bool = False  # the chosen experts' weights sum to one
    shared: MlpSpec | None = None  # an expert that every token uses
    shared_is_gated: bool = True  # its output is multiplied by the sigmoid of a gate of its own
    router_biased: bool = False
    clamp: ClampedSwiglu | None = None  # takes the place of the experts' activation
    # How experts are picked and weighted: see `Routing` in ops/interface.py.
    scoring: Scoring = "softmax"
    corrected: bool = False
    groups: int = 1
    groups_kept: int = 1
    weight_scale: float = 1.0
    jitter: float = 0.0
    scales_inputs: bool = False


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec
    norm: NormSpec
    norms_at: Literal["input", "output", "both"] = "input"  # of the attention and of the MLP
    parallel: bool = False  # the MLP reads the layer's input, not what the attention has added to it
    one_norm: bool = False  # a parallel MLP shares the attention's norm
    residual_scale: float = 1.0  # multiplies what each of the two adds to the residual stream
    cross: AttentionSpec | None = None  # a third block between the two, which shares the layer's KV cache
    gate_size: int = 0  # the attention's and the MLP's outputs are each multiplied by the tanh of so many weights
    mlp_needs_memory: bool = False  # the MLP adds nothing for a token that has no image before it

    @property
    def cache(self) -> CacheSpec:
        attention = self.attention
        if attention.latent:
            return CacheSpec(1, attention.latent.rank, rotary=attention.latent.rotary)
        return CacheSpec(attention.kv_heads, attention.head_dim, attention.window or attention.chunk)

    def with_attention(self, **changes: Any) -> "LayerSpec":
        return replace(self, attention=replace(self.attention, **changes))


@dataclass(frozen=True)
class EncoderSpec:
    """It reads the whole prompt in both directions, and its output is the memory of the decoder's cross-attention."""

    layers: tuple[LayerSpec, ...]  # with the decoder's heads
    start_token: int  # the decoder's first input


@dataclass(frozen=True)
class ModelSpec:
    family: str  # "llama", "baichuan", ...
    hidden_size: int
    vocab_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    variant: str = ""  # "13b", "2-7b", ...; empty where a family has only one
    task: Task = "generate"
    stored_dtype: DtypeName = "float16"  # until the tensors say otherwise
    overflows_float16: bool = False  # its activations do, whatever type its weights are stored in
    input_only_tokens: int = 0  # follow the vocabulary. They have an embedding, and no logit
    embedding_scale: float = 1.0
    embedding_norm: NormSpec | None = None
    tied_head: bool = False
    head_biased: bool = False
    norm_head: bool = False  # each row of the head is scaled to unit length
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    unused_layers: int = 0  # that a checkpoint may store after the last, for multi-token prediction
    cache_policy: CachePolicy = field(default_factory=CachePolicy)
    vision: VisionSpec | None = None
    encoder: EncoderSpec | None = None

    @property
    def attention(self) -> AttentionSpec:
        """The first layer's. All layers have its numbers of heads and its head size."""
        return self.layers[0].attention

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size + self.input_only_tokens

    @property
    def memory_size(self) -> int:
        """The width of what cross-attention reads, or 0 if there is none."""
        return max((layer.cross or layer.attention).memory_size for layer in self.layers)

    def extra_positions(self, most_images: int) -> int:
        """The most that a sequence takes besides its prompt and its output."""
        return 1 if self.encoder else most_images * self.vision.rows if self.vision and self.vision.is_memory else 0

    def longest_span(self, longest_prompt: int) -> int:
        """The most tokens that all see each other, and so must be computed in one step."""
        if self.encoder or (self.vision and self.vision.mask == "prompt"):
            return longest_prompt
        return self.vision.rows if self.vision and self.vision.mask == "image" else 0

    @property
    def learned_positions(self) -> Learned | None:
        return self.attention.positions if isinstance(self.attention.positions, Learned) else None

    @property
    def ropes(self) -> list[Rope]:
        """The distinct rotations that the layers use."""
        every = (layer.attention.positions for layer in self.layers)
        return list(dict.fromkeys(positions for positions in every if isinstance(positions, Rope)))

    @property
    def stable_length(self) -> float:
        """Past this prompt length, a token's rotation depends on the length of its prompt."""
        return min((rope.stable_length for rope in self.ropes), default=math.inf)

    @property
    def longest_sequence(self) -> int:
        """The most tokens that stay within the model's positions."""
        return self.cache_policy.longest_sequence(self.max_positions)

    def map_layers(self, change: Callable[[LayerSpec], LayerSpec]) -> "ModelSpec":
        return replace(self, layers=tuple(map(change, self.layers)))
