"""Which ops, options and formats one rank of a model uses, so that the self-check can try exactly those."""

from dataclasses import dataclass
from typing import NamedTuple

from tgi_backends.checkpoints import transformers_backend
from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES
from tgi_backends.ops.interface import Heads
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.specs.model import ModelConfig

_EMBEDDINGS = ("embed", "beacon_embed")


class MatrixUse(NamedTuple):
    op: str
    block_format: str | None  # None for floats
    reordered: bool = False  # it has a `WeightRows.order`, for act-order or padding
    biased: bool = False
    one_scale_per_row: bool = False


@dataclass(frozen=True)
class Usage:
    config: ModelConfig
    heads: Heads
    kv_format: str | None = None
    matrices: frozenset[MatrixUse] = frozenset()  # none where transformers runs the layers
    embedding_rows: frozenset[int] = frozenset()  # of each matrix that `embed` reads
    head_norm: bool = False
    lora: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, kvargs: Kvargs) -> "Usage":
        config, weights = checkpoint.config, checkpoint.weights
        if (
            config.family == transformers_backend.FAMILY
        ):  # its true heads are known, and compared with transformers, once it runs
            return cls(config, Heads(query=4, kv=2, size=64, group=2), kvargs.kv_format)
        group = config.heads // config.kv_heads
        share = checkpoint.share(kvargs.tp_rank, kvargs.world_size)
        parts = {role: checkpoint.slice(role, share) for role, spec in weights.items() if len(spec.shape) > 1}
        matrices = frozenset(
            MatrixUse(
                op,
                None if part.held_as in FLOAT_TYPES.values() else part.held_as,
                reordered=part.order is not None,
                biased=f"{role}.bias" in weights,
            )
            for role, part in parts.items()
            for op in _ops_that_read(role, config)
        )
        # Such FP8 weights take another kernel, and only their values would tell whether the model has any.
        matrices |= {use._replace(one_scale_per_row=True) for use in matrices if "FP8" in (use.block_format or "")}
        return cls(
            config,
            Heads(len(share.heads), len(share.kv_heads), config.head_dim, group, share.heads.start % group),
            kvargs.kv_format,
            matrices,
            embedding_rows=frozenset(parts[role].rows for role in _EMBEDDINGS if role in parts),
            head_norm=any(role.endswith(".q_norm") for role in weights),
            lora=bool(kvargs.lora_adapters),
        )


def kernel_name(op: str, block_format: str | None) -> str:
    """An op that reads weights has a kernel for each format, and each falls back alone."""
    return f"{op} ({block_format or 'floats'})"


def _ops_that_read(role: str, config: ModelConfig) -> tuple[str, ...]:
    if role in _EMBEDDINGS:
        return ("embed", "linear") if config.tied_head else ("embed",)
    if ".experts." in role:
        return ("mix_experts",)
    # Under LoRA these two go through `linear`.
    return ("gated_linear", "linear") if role.endswith((".gate", ".up")) else ("linear",)
