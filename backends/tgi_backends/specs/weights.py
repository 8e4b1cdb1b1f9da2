"""How a model's weights are declared, and how ranks divide them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tgi_backends.common.errors import LoadError
from tgi_backends.specs.model import ModelConfig

# The fields of `Share`: the dimensions along which ranks divide the model.
Axis = Literal["heads", "kv_heads", "vocab", "mlp", "expert", "shared_expert"]

_KERNEL_TILE = 32
_TILES_FOR_BALANCE = 8


@dataclass(frozen=True)
class WeightSpec:
    """One weight, `[out, in]` or a vector, and where the checkpoint keeps it. With no axis, every rank holds it all."""

    name: str
    shape: tuple[int, ...]
    rows_by: Axis | None = None
    columns_by: Axis | None = None
    packed_shape: tuple[int, ...] | None = None  # of the stored tensor, where that holds several weights
    first_row: int = 0  # within that tensor
    paired_rows: bool = False  # each head's rows are stored as rotary pairs, as GGUF does for Llama

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.packed_shape or self.shape


Weights = dict[str, WeightSpec]


@dataclass(frozen=True)
class Share:
    """One rank's part of each dimension."""

    heads: range
    kv_heads: range
    vocab: range
    mlp: range
    expert: range  # of the width of every expert
    shared_expert: range


def divide(config: ModelConfig, rank: int, world_size: int, block_sizes: Mapping[Axis, int]) -> Share:
    """`block_sizes` gives the widest quantisation block among the weights whose columns follow each axis."""
    widths: dict[Axis, int] = {
        "mlp": config.intermediate_size,
        "expert": config.moe.expert_size if config.moe else 0,
        "shared_expert": config.moe.shared_expert_size if config.moe else 0,
    }
    most = min(config.heads, config.vocab_size, *filter(None, widths.values()))
    if world_size > most:
        raise LoadError(
            f"A model with {config.heads} attention heads cannot be divided among {world_size} shards. "
            f"Set --num-shard to {most} or fewer."
        )

    def part(size: int, unit: int = 1) -> range:
        units = -(-size // unit)
        return range(units * rank // world_size * unit, min(units * (rank + 1) // world_size * unit, size))

    def part_of_width(axis: Axis) -> range:
        size, block = widths[axis], block_sizes.get(axis, 1)
        if block > 1 and size >= block * world_size:
            return part(size, block)
        tiled = size % _KERNEL_TILE == 0 and size >= _KERNEL_TILE * _TILES_FOR_BALANCE * world_size
        return part(size, _KERNEL_TILE if tiled else 1)

    # Whole groups keep each KV head on one rank. With more ranks than groups, KV heads are replicated.
    group = config.heads // config.kv_heads
    heads = part(config.heads, group if world_size <= config.kv_heads else 1)
    return Share(
        heads=heads,
        kv_heads=range(heads.start // group, (heads.stop - 1) // group + 1),
        vocab=part(config.vocab_size),
        mlp=part_of_width("mlp"),
        expert=part_of_width("expert"),
        shared_expert=part_of_width("shared_expert"),
    )
