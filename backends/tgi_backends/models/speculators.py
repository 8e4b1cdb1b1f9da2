"""Loading a checkpoint's speculator beside its decoder."""

from dataclasses import replace
from typing import Any

from loguru import logger

from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.parallel import Group
from tgi_backends.layers.speculators import DraftHeads, EagleNetwork, MedusaHeads, MlpHeads
from tgi_backends.layers.vocabulary import load_head_matrix
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.specs.speculators import Eagle3, Medusa


def load_speculator(
    checkpoint: Checkpoint, kvargs: Kvargs, decoder: Decoder, step_tokens: int, output_rows: int
) -> DraftHeads | EagleNetwork | None:
    """Before any pass is captured, and before the KV cache takes what is left of a GPU."""
    saved, ops = checkpoint.speculator, decoder.ops
    if not saved or kvargs.tp_rank:
        return None
    spec, length = saved.spec, saved.draft_length
    logger.info("Speculation: {}, up to {} tokens a step", spec.name, length)
    alone = Group(replace(kvargs, world_size=1), ops.device)
    borrowed: Any = None
    if saved.borrowed and kvargs.world_size == 1:
        borrowed = decoder.vocabulary_matrix(saved.borrowed)
    elif saved.borrowed:  # of which this rank has only a share
        whole = Builder(checkpoint, ops, alone, output_rows)
        borrowed = whole.matrix("embed") if saved.borrowed == "embed" else load_head_matrix(whole)
    builder = Builder(checkpoint.of_speculator(), ops, alone, step_tokens if isinstance(spec, Eagle3) else output_rows)
    if isinstance(spec, Eagle3):
        return EagleNetwork(builder, decoder, spec, borrowed, saved.token_ids, output_rows)
    if isinstance(spec, Medusa):
        return MedusaHeads(builder, decoder, spec, length, borrowed)
    return MlpHeads(builder, decoder, spec, length)
