"""What rank 0 logs once it has loaded: the limits that hold, and the flags that were lowered or ignored."""

from typing import TYPE_CHECKING

from loguru import logger

from tgi_backends.options.modes import idle_mode_notes
from tgi_backends.options.schema import Options
from tgi_backends.planning.memory import readable_size

if TYPE_CHECKING:
    from tgi_backends.models.tppart import TpPartModel


def log_summary(model: "TpPartModel", options: Options) -> None:
    for note in idle_mode_notes(model.kvargs.mode):
        logger.info("{}", note)
    for note in _adjusted_flags(model, options):
        logger.warning("{}", note)
    capacity, total = model.runner.capacity, model.limits.max_seq_length
    logger.info(
        "Limits: {} input tokens and {} total tokens a request, {} tokens a step, {} requests running at once",
        options.max_input_tokens or total - 1,
        total,
        capacity.step_tokens,
        min(capacity.sequences, capacity.output_rows),
    )
    windowed = f" ({capacity.window_slots} in windowed layers)" if capacity.window_slots else ""
    logger.info("KV cache: {} tokens{}, {}", capacity.slots, windowed, _cache_size(model))
    adapters = ", ".join(f"{name} ({folder})" for name, folder in model.kvargs.lora_adapters)
    logger.info("Adapters: {}", adapters or "none")


def _cache_size(model: "TpPartModel") -> str:
    if not model.runner.caches:
        return "allocated by the model as it needs them"
    size = sum(part.nbytes for cache in model.runner.caches for part in (cache.data, cache.scales) if part is not None)
    shards = model.kvargs.world_size
    return readable_size(size) + (f" on this shard of {shards}" if shards > 1 else "")


def _adjusted_flags(model: "TpPartModel", options: Options) -> list[str]:
    capacity = model.runner.capacity
    device = "a GPU" if model.runner.decoder.ops.device.type == "cuda" else "a CPU"
    notes = []
    if (asked := options.max_batch_prefill_tokens or 0) > capacity.step_tokens:
        notes.append(
            f"--max-batch-prefill-tokens {asked} is lowered to {capacity.step_tokens}, the most in a step on {device}. "
            "Longer prompts take several steps."
        )
    most = capacity.output_rows
    cause = "as many as a step has tokens (--max-batch-prefill-tokens)" if asked == most else f"the most on {device}"
    if (size := options.max_batch_size or 0) > most:
        notes.append(f"--max-batch-size {size} is lowered to {most}, {cause}. Further requests wait.")
    if model.runner.buckets and (size := max(model.kvargs.cuda_graphs or (0,))) > most:
        notes.append(f"--cuda-graphs {size} is lowered to {most}, the most requests that run at once.")
    if options.speculate and (not model.kvargs.speculate or model.config.task == "embed"):
        notes.append("--speculate has no effect: this model cannot check drafts.")
    if options.draft_model and not model.runner.caches:
        notes.append("--draft-model has no effect: this model cannot check drafts.")
    if options.draft_quantize and not (options.draft_model or model.speculator):
        notes.append("--draft-quantize has no effect without --draft-model.")
    return notes
