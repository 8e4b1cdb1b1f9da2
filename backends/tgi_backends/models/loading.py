"""From a checkpoint to a runner that is ready for steps, with limits fitted to the device."""

import gc
from dataclasses import replace
from typing import Any

import torch
from loguru import logger

from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.common.cgroups import available_memory
from tgi_backends.common.errors import LoadError
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.network import Network
from tgi_backends.layers.parallel import Group
from tgi_backends.layers.speculators import DraftHeads, EagleNetwork
from tgi_backends.models.beacon import BeaconCompressor
from tgi_backends.models.buckets import Buckets
from tgi_backends.models.inputs import Capacity
from tgi_backends.models.runner import Runner
from tgi_backends.models.speculators import load_speculator
from tgi_backends.ops.selection import select_device, select_ops
from tgi_backends.ops.usage import Usage
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning import memory
from tgi_backends.planning.shares import share_of
from tgi_backends.specs.beacon import BeaconPolicy

# Left free whatever the memory fraction, for what comes after the KV cache: the CUDA graphs, the sampler's buffers,
# NCCL's and cuBLAS's needs under capture, and the compression of a KV cache.
_RESERVED_BYTES = 1 << 30


def load_runner(
    checkpoint: Checkpoint, kvargs: Kvargs, frees_windows: bool, float_cache: bool = False
) -> tuple[Runner, memory.Limits, DraftHeads | EagleNetwork | None]:
    device = select_device(kvargs)
    checkpoint = checkpoint.on_device(device.type, kvargs)
    group = Group(kvargs, device)
    ops = select_ops(kvargs, Usage.of(checkpoint, kvargs), device, group.all_gather)
    group.attach(ops)
    kind = "cuda" if ops.device.type == "cuda" else "cpu"
    if checkpoint.quantisation and group.rank == 0:
        logger.info("Weights: {}", checkpoint.quantisation)
    limits = None
    if kind == "cpu":
        limits = memory.fit_limits(checkpoint, kvargs, group.least(available_memory()), frees_windows)

    step_tokens, output_rows = memory.step_sizes(checkpoint.spec, kvargs, kind)
    decoder: Network
    compressor = speculator = None
    if checkpoint.no_family:
        from tgi_backends.models.transformers_backend.loading import load_network

        decoder = load_network(checkpoint, kvargs, ops, group, output_rows)
    else:
        builder = Builder(checkpoint, ops, group, step_tokens, bool(kvargs.lora_adapter_dir))
        decoder = Decoder(builder, group, output_rows)
        speculator = load_speculator(checkpoint, kvargs, decoder, step_tokens, output_rows)
        if isinstance(policy := checkpoint.spec.cache_policy, BeaconPolicy):
            compressor = BeaconCompressor(policy, builder, decoder)
    longest = kvargs.max_seq_length or checkpoint.spec.longest_sequence
    if checkpoint.spec.learned_positions:
        longest = min(longest, checkpoint.spec.max_positions)
    extra = checkpoint.spec.extra_positions(kvargs.max_images)
    capacity = Capacity(step_tokens, kvargs.max_req_num, longest + extra, step_tokens, output_rows)
    buckets = Buckets(capacity, kvargs.cuda_graphs) if _pads_steps(decoder, kvargs) else None
    if limits is None:
        slot_tables = 2 if frees_windows and memory.window_split(checkpoint, kvargs, kind) else 1
        slots, width = map(group.least, _room_on_gpu(decoder, capacity, buckets, checkpoint, kvargs, slot_tables))
        limits = memory.fit_cache(checkpoint, kvargs, slots, frees_windows, width)
    if group.rank == 0:
        for note in (*checkpoint.notes, *limits.notes):
            logger.warning("{}", note)

    cache_length = min(limits.max_seq_length + extra, limits.slots)
    capacity = replace(capacity, slots=limits.slots, cache_length=cache_length, window_slots=limits.window_slots)
    kv_format = kvargs.kv_format or (ops.recorder.float_kv_format if float_cache else None)
    runner = Runner(decoder, capacity, kv_format, buckets, compressor)
    group.least(0)  # a barrier: ranks load at different speeds, and a pass's collectives would time out
    if kind == "cuda" or not ops.captures_buckets:  # Triton's interpreter is slow, and has nothing to compile
        runner.warm_up()
    return runner, limits, speculator


def _pads_steps(decoder: Network, kvargs: Kvargs) -> bool:
    ops = decoder.ops
    if kvargs.cuda_graphs == () or ops.captures_any_shape or not isinstance(decoder, Decoder):
        return False
    # A CPU captures no graph, so there the reference can run padded steps too, if asked to.
    return ops.captures_buckets or (ops.device.type == "cpu" and kvargs.cuda_graphs is not None)


def _room_on_gpu(
    decoder: Network,
    capacity: Capacity,
    buckets: Buckets | None,
    checkpoint: Checkpoint,
    kvargs: Kvargs,
    slot_tables: int,
) -> tuple[int, int]:
    """Run every size of step on a small cache and tune the kernels, then see how many slots and positions fit.

    The kernels keep the scratch memory that they take meanwhile, and tuning may use what the cache will get.
    """
    spec, ops, group = decoder.spec, decoder.ops, decoder.group
    runner = Runner(decoder, replace(capacity, slots=1, sequences=1), kvargs.kv_format, buckets)
    group.least(0)
    _rehearse(runner)
    ops.tune()
    group.least(0)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(ops.device)
    runner.run_largest_step()
    torch.cuda.synchronize(ops.device)
    peak = torch.cuda.max_memory_reserved(ops.device)
    del runner
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(ops.device)

    runner_bytes = peak - torch.cuda.memory_reserved(ops.device)  # its buffers, and a step's temporaries
    # The slot tables, and the sampler's table of tokens.
    column_bytes = 4 * (slot_tables * capacity.sequences + capacity.output_rows)
    room = free - (1 - kvargs.mem_fraction) * total - runner_bytes - _RESERVED_BYTES
    dtype: Any = str(ops.dtype).removeprefix("torch.")
    if group.rank == 0:  # the tower loads later, and works beside the steps
        room -= 2 * memory.tower_bytes(checkpoint, dtype)
    draft = memory.draft_memory(checkpoint, kvargs, group.rank)
    if draft.weights:  # it loads later too, and leaves a reserve of its own
        room -= draft.weights + 2 * draft.working + _RESERVED_BYTES
        column_bytes += 8 * capacity.output_rows
    width = memory.table_width(kvargs, capacity.cache_length, column_bytes, room)
    slot_bytes = memory.slot_bytes(spec, share_of(checkpoint, group.rank, group.size), dtype, kvargs.kv_format)
    slot_bytes += memory.speculator_memory(checkpoint, kvargs, group.rank).per_slot
    return int((room - width * column_bytes) // (slot_bytes + draft.per_slot)), width


def _rehearse(runner: Runner) -> None:
    """The self-check runs on small shapes, so a kernel may first fail here, at the model's own."""
    try:
        runner.rehearse()
    except torch.OutOfMemoryError:
        raise LoadError(
            "The GPU has no room for a step beside the weights. "
            "Lower --max-batch-prefill-tokens, or use --quantize or more shards."
        ) from None
    except Exception as error:  # compilers, drivers and torch raise all kinds
        logger.opt(exception=error).debug("Warm-up failed")
        cause = str(error).strip().rpartition("\n")[2]
        raise LoadError(
            f"A kernel failed at this model's shapes: {cause}. `--kernels reference` serves it, more slowly."
        ) from None
