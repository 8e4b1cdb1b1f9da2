"""Loading `--draft-model`, which rank 0 holds whole beside its share of the served model."""

from dataclasses import replace

from loguru import logger

from tgi_backends.checkpoints.draft import DraftCheckpoint, about_the_draft
from tgi_backends.models.loading import load_runner
from tgi_backends.models.runner import Runner

DRAFT_LENGTH = 8  # unless --speculate sets it
_MOST_STEP_TOKENS = 2048  # on a GPU, each larger size of step is one more graph to capture


def load_draft(draft: DraftCheckpoint, served: Runner) -> Runner:
    """It gets as many slots and table rows as the served model."""
    capacity = served.capacity
    kvargs = replace(
        draft.kvargs,
        max_total_token_num=capacity.slots,
        max_seq_length=min(capacity.cache_length, draft.checkpoint.spec.longest_sequence),
        max_req_num=min(capacity.sequences, capacity.output_rows),
        max_step_tokens=max(min(capacity.step_tokens, _MOST_STEP_TOKENS), 2),
    )
    logger.info("Loading the draft model {}", kvargs.weight_dir)
    with about_the_draft():
        checkpoint = replace(draft.checkpoint, quantisation=None)  # whose log line would name --quantize
        return load_runner(checkpoint, kvargs, frees_windows=False)[0]
