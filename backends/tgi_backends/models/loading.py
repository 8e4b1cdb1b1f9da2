"""From a checkpoint to a runner that is ready for steps, with limits fitted to the device."""

import gc
from dataclasses import replace
from typing import Any

import torch
from loguru import logger

from tgi_backends.checkpoints import foreign, sizing
from tgi_backends.checkpoints.beacon import longest_sequence
from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.checkpoints.kvargs import Kvargs
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.network import Network
from tgi_backends.layers.parallel import Group
from tgi_backends.models.runner import Capacity, Runner
from tgi_backends.ops.interface import Ops
from tgi_backends.ops.selection import select_device, select_ops

# Rows of a step, by device: (the default, the most). A CPU gains nothing from more, and streams would stall.
_STEP_ROWS = {"cpu": (512, 512), "cuda": (8192, 16384)}
_OUTPUT_ROWS = {"cpu": 256, "cuda": 512}
_DEFAULT_BUCKETS = (1, 2, 4, *range(8, 65, 8), *range(80, 257, 16))
_GRAPH_BYTES = 768 << 20
_SAMPLER_COPIES_OF_LOGITS = 4


def load_runner(checkpoint: Checkpoint, kvargs: Kvargs) -> tuple[Runner, sizing.Limits]:
    ops = select_ops(kvargs, checkpoint.config.stored_dtype, select_device(kvargs))
    kind = "cuda" if ops.device.type == "cuda" else "cpu"
    group = Group(kvargs, ops)
    if checkpoint.quantisation and group.rank == 0:
        logger.info("Weights: {}", checkpoint.quantisation)
    limits = None
    if kind == "cpu":
        limits = sizing.fit_limits(checkpoint, kvargs, group.least(sizing.available_memory()))

    default_rows, most_rows = _STEP_ROWS[kind]
    step_rows = min(kvargs.max_step_tokens or default_rows, most_rows)
    output_rows = min(step_rows, _OUTPUT_ROWS[kind])
    decoder: Network
    buckets: tuple[int, ...]
    if checkpoint.config.family == foreign.FAMILY:
        from tgi_backends.models.foreign.loading import load_network

        decoder, buckets = load_network(checkpoint, kvargs, ops, group, output_rows), ()
    else:
        decoder = Decoder(Builder(checkpoint, ops, group, step_rows), group, output_rows)
        buckets = _buckets(ops, kvargs)
    capacity = Capacity(step_rows, kvargs.max_req_num, step_rows, step_rows, output_rows)
    if limits is None:
        slots = group.least(_slots_that_fit_on_card(decoder, capacity, checkpoint, kvargs))
        limits = sizing.fit_cache(checkpoint, kvargs, slots)
    if group.rank == 0:
        for note in limits.notes:
            logger.warning("{}", note)

    capacity = replace(capacity, slots=limits.slots, entries=min(limits.max_seq_length, limits.slots))
    runner = Runner(decoder, capacity, kvargs.kv_format, buckets)
    group.least(0)  # ranks load at different speeds, and only the host's group may wait for long
    runner.warm_up()
    return runner, limits


def _buckets(ops: Ops[Any, Any], kvargs: Kvargs) -> tuple[int, ...]:
    if ops.captures_any_shape:
        return ()
    if kvargs.cuda_graphs is not None:
        return kvargs.cuda_graphs
    return _DEFAULT_BUCKETS if ops.device.type == "cuda" and ops.name != "reference" else ()


def _slots_that_fit_on_card(decoder: Network, probe: Capacity, checkpoint: Checkpoint, kvargs: Kvargs) -> int:
    """Run the largest step on a small cache, and see what memory is left at its peak."""
    config, ops, group = decoder.config, decoder.ops, decoder.group
    runner = Runner(decoder, replace(probe, slots=1, sequences=1), kvargs.kv_format, buckets=())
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

    step_bytes = peak - torch.cuda.memory_reserved(ops.device)
    # The slot table, and the sampler's table of tokens.
    table_bytes = 4 * (probe.sequences + probe.output_rows) * (kvargs.max_seq_length or longest_sequence(config))
    sampler_bytes = _SAMPLER_COPIES_OF_LOGITS * 4 * probe.output_rows * config.vocab_size
    room = free - (1 - kvargs.mem_fraction) * total - step_bytes - table_bytes - sampler_bytes - _GRAPH_BYTES
    dtype: Any = str(ops.dtype).removeprefix("torch.")
    return int(room // sizing.slot_bytes(config, checkpoint.share(group.rank, group.size), dtype, kvargs.kv_format))
