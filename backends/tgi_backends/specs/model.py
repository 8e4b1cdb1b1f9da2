"""What the shared decoder needs to know about a model, whatever its family or file format."""

from dataclasses import dataclass
from typing import Literal

DtypeName = Literal["float32", "float16", "bfloat16"]
Task = Literal["generate", "embed"]


@dataclass(frozen=True)
class RopeConfig:
    """Rotary positions, with every default already applied."""

    theta: float = 10000.0
    scaling: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_positions: int = 0  # the length before scaling; `dynamic` and `longrope` change past it
    attention_factor: float = 1.0  # multiplies cos and sin
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # yarn rounds the ends of its ramp
    divisors: tuple[float, ...] = ()  # one per frequency: GGUF's `rope_freqs`, longrope's `short_factor`
    long_divisors: tuple[float, ...] = ()  # longrope's `long_factor`


@dataclass(frozen=True)
class MoeConfig:
    sparse_layers: frozenset[int]
    experts: int
    experts_per_token: int
    expert_size: int
    shared_expert_size: int = 0
    normalise_top_k: bool = False


@dataclass(frozen=True)
class BeaconConfig:
    """Activation Beacon: each full window of cache entries is compressed into `window // ratio` of them."""

    window: int
    ratios: tuple[int, ...]  # ascending; 0 keeps a window as it is
    headroom: int  # tokens of output that the choice of ratio allows for
    attention: Literal["step-expansion", "segmentation", "full-coverage"]
    attend_previous: bool
    twins: frozenset[str]  # of "q", "k", "v", "o", "mlp"


@dataclass(frozen=True)
class ModelConfig:
    family: str  # "llama", "baichuan", ...
    variant: str  # "13b", "2-7b", ...; empty where a family has only one
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    stored_dtype: DtypeName
    rope: RopeConfig | None  # None means ALiBi
    task: Task = "generate"
    tied_head: bool = False
    norm_head: bool = False  # Baichuan2 scales each row of the head to unit length
    windows: tuple[int | None, ...] = ()  # each layer's sliding window; empty if none has one
    moe: MoeConfig | None = None
    beacon: BeaconConfig | None = None
