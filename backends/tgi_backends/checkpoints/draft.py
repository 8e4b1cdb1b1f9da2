"""How `--draft-model` is loaded, and which models can be one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tgi_backends.checkpoints.checkpoint import Checkpoint, open_checkpoint
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES
from tgi_backends.common.errors import LoadError
from tgi_backends.options.kvargs import Kvargs


class DraftCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    kvargs: Kvargs  # for one rank, and without the limits that follow from the served model's


def open_draft(served: Checkpoint, kvargs: Kvargs, quick: bool = False) -> DraftCheckpoint | None:
    if not kvargs.draft_model or not kvargs.may_draft or served.speculator:
        return None
    if served.spec.encoder or served.spec.task != "generate":
        raise LoadError("--draft-model needs --model-id to be a decoder that generates text. Leave it out.")
    own = Kvargs(
        kvargs.draft_model,
        quantize=None if kvargs.draft_quantize == "none" else kvargs.draft_quantize,
        max_seq_length=None,
        max_images=0,
        kernels=kvargs.kernels,
        device=kvargs.device,
        cuda_graphs=kvargs.cuda_graphs,
        mem_fraction=kvargs.mem_fraction,
    )
    with about_the_draft():
        checkpoint = open_checkpoint(own, quick=quick)
        spec = checkpoint.spec
        if checkpoint.no_family or spec.encoder or spec.task != "generate" or spec.cache_policy.compresses_from:
            raise LoadError(f"{checkpoint.origin} is not a plain decoder of a built-in family. Choose another.")
        # Its speed is that of reading its weights, and 8 bits guess as well as 16.
        if not kvargs.draft_quantize and all(one.dtype in FLOAT_TYPES.values() for one in checkpoint.tensors.values()):
            own = replace(own, quantize="eetq")
            checkpoint = open_checkpoint(own, quick=quick)
        checkpoint.verify_load()
    return DraftCheckpoint(checkpoint, own)


@contextmanager
def about_the_draft() -> Iterator[None]:
    """Errors name the flags of the served model unless they are reworded."""
    try:
        yield
    except LoadError as error:
        advice = str(error).replace("--model-id", "--draft-model").replace("--quantize", "--draft-quantize")
        advice = advice.replace("--revision", "the part after @")
        raise LoadError(f"The draft model cannot be used. {advice}") from None
