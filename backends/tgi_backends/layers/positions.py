"""How a token's position enters attention: RoPE's angles, ALiBi's slopes or T5's biases."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tgi_backends.ops.interface import Ops
from tgi_backends.specs.positions import Alibi, RelativeBuckets, Rope

_TABLE_ROWS_AT_ONCE = 4096
# For a table of angles. On a CPU it is not in the memory estimate, so it must fit in that estimate's margin.
_MOST_TABLE_BYTES = {"cpu": 32 << 20, "cuda": 128 << 20}

# For each rotation that a model uses, the cosines and sines of a step's tokens.
Angles = Mapping[Rope, Tensor]


def alibi_slopes(heads: int, alibi: Alibi) -> Tensor:
    """The slopes of all heads; a rank takes its slice of them."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [(head + 1) / power for head in range(power)]
    exponents += [(head + 0.5) / power for head in range(heads - power)]
    return torch.tensor([alibi.scale * 2.0 ** (-alibi.max_bias * exponent) for exponent in exponents])


def bias_by_distance(by_bucket: Tensor, spec: RelativeBuckets) -> Tensor:
    """From `[buckets, heads]` to the `relative_bias` of `Scores`.

    Half of a direction's buckets have one distance each, and the others grow geometrically.
    """
    offsets = torch.arange(-spec.max_distance, spec.max_distance + 1)
    count = spec.buckets // 2 if spec.bidirectional else spec.buckets
    exact, distance = count // 2, offsets.abs()
    growth = (distance.clamp_min(1) / exact).log() / math.log(spec.max_distance / exact) * (count - exact)
    bucket = torch.where(distance < exact, distance, (exact + growth.long()).clamp_max(count - 1))
    return by_bucket[bucket + count * (offsets > 0) * spec.bidirectional].T


class Rotary:
    """Computes each step's cosines and sines, in float32 as the models' own code does."""

    def __init__(self, rope: Rope, head_size: int, device: torch.device) -> None:
        self._rope = rope
        self._size = rope.dims or head_size
        exponents = torch.arange(0, self._size, 2).float() / self._size
        plain = 1 / rope.theta**exponents
        self._exponents = exponents.to(device)
        self._frequencies = _scaled(rope, plain).to(device)
        self._long_frequencies = (plain / torch.tensor(rope.long_divisors or 1.0)).to(device)
        self._axis_of_frequency = torch.tensor(
            [axis for axis, size in enumerate(rope.sections) for _ in range(size)], device=device
        )

    def fill(self, positions: Tensor, prompt_lengths: Tensor, out: Tensor, axes: Tensor | None = None) -> None:
        """Tokens are rotated as if their prompt had run in one piece, so chunked prefill changes nothing."""
        turns = axes[:, self._axis_of_frequency] if axes is not None and self._rope.sections else positions[:, None]
        angles = turns * self._frequencies_at(positions, prompt_lengths)
        torch.cat([angles.cos(), angles.sin()], dim=1, out=out)
        if self._rope.attention_factor != 1:
            out *= self._rope.attention_factor

    def table(self, length: int) -> Tensor | None:
        """What `fill` gives for each position below `length`, or None if that is large or depends on the prompt."""
        most_bytes = _MOST_TABLE_BYTES["cuda" if self._frequencies.is_cuda else "cpu"]
        if self._rope.sections or length > self._rope.stable_length or 4 * length * self._size > most_bytes:
            return None
        positions = torch.arange(length, device=self._frequencies.device)
        table = self._frequencies.new_empty(length, self._size)
        for part, out in zip(positions.split(_TABLE_ROWS_AT_ONCE), table.split(_TABLE_ROWS_AT_ONCE), strict=True):
            self.fill(part, part, out)
        return table

    def _frequencies_at(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        rope, threshold = self._rope, self._rope.stable_length
        if threshold == math.inf:
            return self._frequencies
        lengths = torch.maximum(positions + 1, prompt_lengths)[:, None]
        if rope.scaling == "longrope":
            return torch.where(lengths > threshold, self._long_frequencies, self._frequencies)
        stretch = rope.factor * lengths.clamp_min(threshold) / threshold - (rope.factor - 1)
        return 1 / (rope.theta * stretch ** (self._size / (self._size - 2))) ** self._exponents


class StepAngles:
    """Gives each step its angles: from a table where one is possible, and otherwise computed afresh."""

    def __init__(self, ropes: Sequence[Rope], head_size: int, ops: Ops[Any, Any], tokens: int, longest: int) -> None:
        self._ops = ops
        self._rotaries = {rope: Rotary(rope, head_size, ops.device) for rope in ropes}
        self._tables = {rope: rotary.table(longest) for rope, rotary in self._rotaries.items()}
        self._buffers = {rope: torch.empty(tokens, rope.dims or head_size, device=ops.device) for rope in ropes}
        self._computed = [(self._rotaries[rope], self._buffers[rope]) for rope in ropes if self._tables[rope] is None]

    def prepare(self, positions: Tensor, prompt_lengths: Tensor, axes: Tensor | None = None) -> None:
        """The part that calls torch, and so comes before a recorded pass."""
        for rotary, buffer in self._computed:
            rotary.fill(positions, prompt_lengths, buffer[: len(positions)], axes)

    def look_up(self, positions: Tensor) -> Angles:
        angles = {rope: buffer[: len(positions)] for rope, buffer in self._buffers.items()}
        for rope, table in self._tables.items():
            if table is not None:
                self._ops.take_rows(table, positions, angles[rope])
        return angles


def _scaled(rope: Rope, plain: Tensor) -> Tensor:
    if rope.divisors:
        plain = plain / torch.tensor(rope.divisors)
    if rope.scaling == "linear":
        return plain / rope.factor
    if rope.scaling == "llama3":
        turns = rope.original_positions * plain / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)).clamp(0, 1)
    elif rope.scaling == "yarn":
        kept = 1 - _yarn_ramp(rope, 2 * len(plain))
    else:
        return plain
    return kept * plain + (1 - kept) * plain / rope.factor


def _yarn_ramp(rope: Rope, size: int) -> Tensor:
    low, high = (
        size * math.log(rope.original_positions / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return ((torch.arange(size // 2) - low) / (high - low or 1e-3)).clamp(0, 1)
