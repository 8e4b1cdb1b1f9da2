"""The ways in which a token's position enters a model."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary positions, with every default already applied."""

    theta: float = 10000.0
    scaling: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_positions: int = 0  # the length before scaling
    attention_factor: float = 1.0  # multiplies cos and sin
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # yarn rounds the ends of its ramp
    divisors: tuple[float, ...] = ()  # one per frequency: GGUF's `rope_freqs`, longrope's `short_factor`
    long_divisors: tuple[float, ...] = ()  # longrope's `long_factor`
    dims: int = 0  # only a head's first so many channels are rotated; 0 is all of them
    interleaved: bool = False  # pairs are neighbouring channels, as in GPT-J, not channels half the width apart
    sections: tuple[int, ...] = ()  # M-RoPE: so many frequencies in turn follow an image's time, rows and columns

    @property
    def stable_length(self) -> float:
        """The sequence length past which the angles depend on that length."""
        return self.original_positions if self.scaling in ("dynamic", "longrope") else math.inf


@dataclass(frozen=True)
class Alibi:
    """Each head subtracts its slope times the distance from every attention score."""

    max_bias: float = 8.0  # the last head's slope is 2 ** -max_bias
    scale: float = 1.0  # multiplies every slope


@dataclass(frozen=True)
class Learned:
    """A table with a row for each position, which is added to the token's embedding."""

    rows: int
    offset: int = 0  # the row of position 0


@dataclass(frozen=True)
class RelativeBuckets:
    """T5's: each head adds to a score a learned bias for the distance. Long distances share buckets."""

    buckets: int
    max_distance: int  # all from here on share the last
    bidirectional: bool = False  # half of the buckets are for keys that come after the query


Positions = Rope | Alibi | Learned | RelativeBuckets | None
