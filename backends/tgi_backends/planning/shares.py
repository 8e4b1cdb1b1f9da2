"""How ranks divide a model. Heads, columns and vocabulary need not divide evenly."""

from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.common.errors import LoadError
from tgi_backends.specs.weights import Axis, Share

_KERNEL_TILE = 32
_TILES_FOR_BALANCE = 8


def share_of(checkpoint: Checkpoint, rank: int, world_size: int) -> Share:
    spec, attention = checkpoint.spec, checkpoint.spec.attention
    widths: dict[Axis, int] = {}
    block_sizes: dict[Axis, int] = {}  # the widest quantisation block along each axis, which a cut should not split
    for role, weight in checkpoint.weights.items():
        if axis := weight.columns_by:
            widths[axis] = weight.shape[1]
            block_sizes[axis] = max(block_sizes.get(axis, 1), checkpoint.block_size(role))
    most = min(attention.heads, spec.vocab_size, *widths.values())
    if world_size > most:
        raise LoadError(
            f"A model with {attention.heads} attention heads cannot be divided among {world_size} shards. "
            f"Set --num-shard to {most} or fewer."
        )

    def part(size: int, unit: int = 1) -> range:
        units = -(-size // unit)
        return range(units * rank // world_size * unit, min(units * (rank + 1) // world_size * unit, size))

    def part_of_width(axis: Axis) -> range:
        size, block = widths.get(axis, 0), block_sizes.get(axis, 1)
        if block > 1 and size >= block * world_size:
            return part(size, block)
        tiled = size % _KERNEL_TILE == 0 and size >= _KERNEL_TILE * _TILES_FOR_BALANCE * world_size
        return part(size, _KERNEL_TILE if tiled else 1)

    # A rank gets all the query heads of a KV head. With more ranks than KV heads, those are replicated.
    group = attention.heads // attention.kv_heads
    heads = part(attention.heads, group if world_size <= attention.kv_heads else 1)
    vocab = part(spec.vocab_size)
    return Share(
        heads=heads,
        kv_heads=range(heads.start // group, (heads.stop - 1) // group + 1),
        vocab=vocab,
        input_vocab=range(vocab.start, spec.input_vocab_size) if rank == world_size - 1 else vocab,
        mlp=part_of_width("mlp"),
        expert=part_of_width("expert"),
        shared_expert=part_of_width("shared_expert"),
    )
