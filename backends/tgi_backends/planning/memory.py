"""How much memory a model needs, and the limits that fit in what there is. A slot is one token of KV cache."""

import math
import sys
from bisect import bisect_right
from dataclasses import dataclass

from tgi_backends.checkpoints.adapters import Adapter
from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.checkpoints.draft import open_draft
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, SIZES, bytes_of
from tgi_backends.common.cgroups import available_memory
from tgi_backends.common.errors import LoadError
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.shares import share_of
from tgi_backends.planning.windows import WindowSplit
from tgi_backends.specs.model import DtypeName, ModelSpec
from tgi_backends.specs.roles import BY_HEAD
from tgi_backends.specs.speculators import Eagle3
from tgi_backends.specs.weights import Share

_PROCESS_BYTES = 300 << 20  # an idle rank: Python, torch and the tokenizer
# Tokens in a step, by device: (the default, the most). A CPU gains nothing from more, and streams would stall.
STEP_TOKENS = {"cpu": (512, 512), "cuda": (8192, 16384)}
OUTPUT_ROWS = {"cpu": 256, "cuda": 512}
_TRANSFORMERS_BYTES = 250 << 20  # what importing it adds
PREPROCESSED_BYTES = 256 << 20  # for images between counting their tokens and encoding them
_POOL_SHARE = 0.8  # of the memory left, for a KV cache whose size no flag sets: the host has other work
_TABLE_SHARE = 0.25  # of a GPU's room for the KV cache: the most for its tables, if no flag sets their width
_EAGLE_ROWS = 12  # its buffers for a token, in hidden sizes
_WEIGHTS_PER_SCALE = 128  # of those that are held as int16
_AMPLE_SLOTS = 65536
_FEWEST_TOKENS = 16


@dataclass(frozen=True)
class Limits:
    slots: int
    max_seq_length: int
    notes: tuple[str, ...] = ()  # what the operator should be told
    window_slots: int = 0  # of the windowed layers, if they have fewer than `slots`


@dataclass(frozen=True)
class RankMemory:
    """One rank's needs, in bytes."""

    weights: int
    working: int
    per_slot: int


def readable_size(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def slot_bytes(spec: ModelSpec, share: Share, dtype: DtypeName, kv_format: str | None) -> int:
    """What one token takes of the KV cache on one rank, over all layers."""
    value = 1 if kv_format else bytes_of(FLOAT_TYPES[dtype], 1)
    scale = 4 if kv_format == "int8" else 0
    return sum(layer.cache.slot_bytes(len(share.kv_heads), value, scale) for layer in spec.layers)


def step_sizes(spec: ModelSpec, kvargs: Kvargs, device: str) -> tuple[int, int]:
    """The most tokens of a step, and the most of those that get logits."""
    default_tokens, most_tokens = STEP_TOKENS[device]
    tokens = min(kvargs.max_step_tokens or default_tokens, most_tokens)
    outputs = min(tokens, OUTPUT_ROWS[device])
    span = spec.longest_span(kvargs.max_seq_length or spec.longest_sequence)
    return max(tokens, span + outputs), outputs  # a span cannot be cut, and must fit beside the decoding sequences


def window_split(checkpoint: Checkpoint, kvargs: Kvargs, device: str) -> WindowSplit | None:
    spec, dtype = checkpoint.spec, kvargs.data_type or checkpoint.spec.stored_dtype
    tokens, outputs = step_sizes(spec, kvargs, device)
    longest = kvargs.max_seq_length or spec.longest_sequence
    draft_layers = 0
    if drafted := _proposer_memory(checkpoint, kvargs, 0).per_slot:
        own = slot_bytes(spec, share_of(checkpoint, 0, kvargs.world_size), dtype, kvargs.kv_format)
        draft_layers = math.ceil(len(spec.layers) * drafted / own)
    return WindowSplit.of(spec, longest, tokens, min(kvargs.max_req_num, outputs), draft_layers)


def tower_bytes(checkpoint: Checkpoint, dtype: DtypeName) -> int:
    """A vision tower's weights, which are held as floats. Encoding a large image is taken to need as much again."""
    tensors = [tensor for tensor in checkpoint.tower.values() if tensor.dtype in SIZES]
    # Any tensor but a float is counted as codes of four bits.
    counts = (one.size if one.dtype in FLOAT_TYPES.values() else 2 * bytes_of(one.dtype, one.size) for one in tensors)
    return bytes_of(FLOAT_TYPES[dtype], sum(counts))


def rank_memory(checkpoint: Checkpoint, kvargs: Kvargs, rank: int) -> RankMemory:
    spec = checkpoint.spec
    dtype = kvargs.data_type or spec.stored_dtype
    share = share_of(checkpoint, rank, kvargs.world_size)
    adapters = [*checkpoint.adapters, Adapter(checkpoint.unmerged, {})]
    adapted = sum(adapter.size(share, spec.attention.head_dim) for adapter in adapters)
    weights = bytes_of(FLOAT_TYPES[dtype], adapted)
    weights += sum(_weight_bytes(checkpoint, role, share, dtype, kvargs) for role in checkpoint.weights)
    head_width = spec.attention.head_dim + (spec.attention.latent.rank if spec.attention.latent else 0)
    row = 3 * spec.hidden_size + 2 * (len(share.heads) + len(share.kv_heads)) * head_width + len(share.mlp)
    tokens = max(*STEP_TOKENS["cpu"], step_sizes(spec, kvargs, "cpu")[0])
    buffers = 4 * (tokens * row + OUTPUT_ROWS["cpu"] * spec.vocab_size)
    if checkpoint.tower and rank == 0:
        weights += tower_bytes(checkpoint, dtype)
        buffers += tower_bytes(checkpoint, dtype) + _TRANSFORMERS_BYTES + PREPROCESSED_BYTES
        buffers += kvargs.image_cache_size << 20
    draft = _proposer_memory(checkpoint, kvargs, rank)
    per_slot = slot_bytes(spec, share, dtype, kvargs.kv_format) + draft.per_slot
    return RankMemory(weights + draft.weights, _PROCESS_BYTES + buffers + draft.working, per_slot)


def _proposer_memory(checkpoint: Checkpoint, kvargs: Kvargs, rank: int) -> RankMemory:
    return (speculator_memory if checkpoint.speculator else draft_memory)(checkpoint, kvargs, rank)


def draft_memory(checkpoint: Checkpoint, kvargs: Kvargs, rank: int) -> RankMemory:
    if rank or not (draft := open_draft(checkpoint, kvargs, quick=True)):
        return RankMemory(0, 0, 0)
    alone = rank_memory(draft.checkpoint, draft.kvargs, 0)
    return RankMemory(alone.weights, alone.working - _PROCESS_BYTES, alone.per_slot)


def speculator_memory(checkpoint: Checkpoint, kvargs: Kvargs, rank: int) -> RankMemory:
    if rank or not (saved := checkpoint.speculator):
        return RankMemory(0, 0, 0)
    own, dtype = checkpoint.of_speculator(), kvargs.data_type or checkpoint.spec.stored_dtype
    whole = share_of(own, 0, 1)
    weights = sum(_weight_bytes(own, role, whole, dtype, kvargs) for role in own.weights)
    if saved.borrowed and kvargs.world_size > 1:
        weights += _weight_bytes(checkpoint, saved.borrowed, share_of(checkpoint, 0, 1), dtype, kvargs)
    logits = 4 * OUTPUT_ROWS["cpu"] * (len(saved.token_ids) or own.spec.vocab_size)
    if not isinstance(saved.spec, Eagle3):
        return RankMemory(weights, logits, 0)
    buffers = 4 * STEP_TOKENS["cpu"][0] * (_EAGLE_ROWS * own.spec.hidden_size + len(whole.mlp))
    return RankMemory(weights, logits + buffers, slot_bytes(own.spec, whole, dtype, kvargs.kv_format))


def _weight_bytes(checkpoint: Checkpoint, role: str, share: Share, dtype: DtypeName, kvargs: Kvargs) -> int:
    part = checkpoint.slice(role, share)
    is_widened = kvargs.kernels == "reference" or role.endswith(BY_HEAD)
    if part.held_as in FLOAT_TYPES.values() or is_widened:
        return part.rows * bytes_of("F32" if part.columns == 1 else FLOAT_TYPES[dtype], part.columns)
    return part.rows * bytes_of(part.held_as, part.held_columns)


def cpu_memory(checkpoint: Checkpoint, kvargs: Kvargs, rank: int) -> RankMemory:
    """With the scales of the C++ kernels' int16. They are counted on every CPU, though only x86 has them."""
    plain, spec = rank_memory(checkpoint, kvargs, rank), checkpoint.spec
    if (kvargs.data_type or spec.stored_dtype) == "float32" or kvargs.kernels not in ("auto", "cpu"):
        return plain
    share = share_of(checkpoint, rank, kvargs.world_size)
    parts = (checkpoint.slice(role, share) for role, weight in checkpoint.weights.items() if len(weight.shape) > 1)
    floats = (part for part in parts if part.held_as in FLOAT_TYPES.values())
    weight_scales = sum(part.rows * math.ceil(part.columns / _WEIGHTS_PER_SCALE) for part in floats)
    slot_scales = 0 if kvargs.kv_format or spec.attention.latent else 2 * len(share.kv_heads) * len(spec.layers)
    return RankMemory(plain.weights + 4 * weight_scales, plain.working, plain.per_slot + 4 * slot_scales)


def heaviest_host(ranks: list[RankMemory], kvargs: Kvargs) -> list[RankMemory]:
    """The ranks of the host with the most weights. All ranks fit their limits to that host, so that they agree."""
    hosts = (ranks[first : first + kvargs.local_size] for first in range(0, len(ranks), kvargs.local_size))
    return max(hosts, key=lambda host: sum(rank.weights for rank in host))


def fit_limits(
    checkpoint: Checkpoint, kvargs: Kvargs, free_bytes: int | None = None, frees_windows: bool = True
) -> Limits:
    """The limits on the CPU, with no weight loaded yet."""
    free = available_memory() if free_bytes is None else free_bytes
    ranks = heaviest_host([cpu_memory(checkpoint, kvargs, rank) for rank in range(kvargs.world_size)], kvargs)
    fixed = sum(rank.weights + rank.working for rank in ranks)
    slots = (free - fixed) // sum(rank.per_slot for rank in ranks)
    if slots < _FEWEST_TOKENS:
        remedies = ["free some memory", "serve a smaller model or a quantised GGUF file"]
        if smaller := _smaller_weights(checkpoint):
            remedies.insert(0, smaller)
        if (kvargs.data_type or checkpoint.spec.stored_dtype) == "float32":
            remedies.insert(0, "set --dtype bfloat16")
        if kvargs.world_size > 1:
            remedies.insert(0, "lower --num-shard")
        raise LoadError(
            f"{checkpoint.origin} needs {readable_size(fixed)} before any KV cache "
            f"({readable_size(sum(rank.weights for rank in ranks))} of weights), and {readable_size(free)} "
            f"of memory is free. To make it fit, {', or '.join(remedies)}."
        )
    spec = checkpoint.spec
    needed = spec.cache_policy.slots_for_prompts(kvargs.max_seq_length or spec.longest_sequence)
    needed += spec.extra_positions(kvargs.max_images)
    split = window_split(checkpoint, kvargs, "cpu") if frees_windows else None
    usual_room = max(int(slots * _POOL_SHARE), _FEWEST_TOKENS)
    return _fit(spec, kvargs, split, slots, usual_room, max(_AMPLE_SLOTS, 2 * needed))


def table_width(kvargs: Kvargs, longest: int, column_bytes: int, room: float) -> int:
    """For how many positions a GPU's tables get a column. For Llama 4's ten million they would fill any GPU."""
    return longest if kvargs.max_seq_length else min(longest, max(int(_TABLE_SHARE * room // column_bytes), 1))


def fit_cache(
    checkpoint: Checkpoint, kvargs: Kvargs, slots_that_fit: int, frees_windows: bool = True, width: int = sys.maxsize
) -> Limits:
    """The limits on a device that has measured its room for the cache, beside tables of `width` positions."""
    if slots_that_fit < _FEWEST_TOKENS:
        raise LoadError(
            f"{checkpoint.origin} leaves no memory for a KV cache. Raise --num-shard or --cuda-memory-fraction, "
            f"lower --max-batch-prefill-tokens, or {_smaller_weights(checkpoint) or 'serve a smaller model'}."
        )
    split = window_split(checkpoint, kvargs, "cuda") if frees_windows else None
    return _fit(checkpoint.spec, kvargs, split, slots_that_fit, slots_that_fit, sys.maxsize, width)


def _smaller_weights(checkpoint: Checkpoint) -> str | None:
    is_quantised = any(tensor.dtype not in FLOAT_TYPES.values() for tensor in checkpoint.tensors.values())
    if is_quantised or checkpoint.no_family:
        return None
    if checkpoint.scheme:
        return None if checkpoint.scheme == "int4" else "set --quantize bitsandbytes-nf4"
    return "set --quantize eetq"


def _fit(
    spec: ModelSpec,
    kvargs: Kvargs,
    split: WindowSplit | None,
    room: int,
    usual_room: int,
    ample: int,
    width: int = sys.maxsize,
) -> Limits:
    """The rooms count tokens that every layer keeps. Only a flag makes the cache exceed `usual_room` or `ample`."""
    most_slots, usual_slots = (split.most_slots(room), split.usual_slots(usual_room)) if split else (room, usual_room)
    needed = spec.cache_policy.slots_for_prompts(kvargs.max_seq_length) if kvargs.max_seq_length else 0
    slots = kvargs.max_total_token_num or min(max(min(usual_slots, ample), needed), most_slots)
    if slots > most_slots:
        raise LoadError(
            f"--max-batch-total-tokens {slots} does not fit in memory, which has room for {most_slots} tokens of "
            "KV cache. Lower it, or leave it out to have it fitted."
        )
    trained = spec.longest_sequence
    wanted = kvargs.max_seq_length or trained
    notes = []
    if spec.learned_positions and wanted > trained:
        notes.append(f"Sequences are limited to {trained} tokens instead of {wanted}: the model has no more positions.")
        wanted = trained
    longest = bisect_right(range(1, min(wanted, width) + 1), slots, key=spec.cache_policy.slots_for_prompts)
    if longest < wanted:
        if kvargs.max_seq_length and not kvargs.max_total_token_num:
            raise LoadError(
                f"--max-total-tokens {wanted} does not fit in memory, which has room for a sequence of {longest} "
                "tokens. Lower it, or leave it out to have it fitted."
            )
        is_by_flag = kvargs.max_total_token_num and longest < width
        cause = f"--max-batch-total-tokens {slots}" if is_by_flag else "the free memory"
        notes.append(f"Sequences are limited to {longest} tokens instead of {wanted}, the longest that fit in {cause}.")
    if longest > trained:
        notes.append(
            f"--max-total-tokens {longest} is past the model's {trained} tokens; answers degrade beyond those."
        )
    if spec.vision and spec.vision.is_memory and (images := (slots - 2) // spec.vision.rows) < kvargs.max_images:
        remedy = "raise --max-batch-total-tokens" if kvargs.max_total_token_num else "give the KV cache more memory"
        notes.append(
            f"A request can have {images} images instead of {kvargs.max_images}: each takes {spec.vision.rows} of the "
            f"KV cache's {slots} tokens. For more, {remedy}."
        )
    is_usual = slots <= usual_slots and not kvargs.max_total_token_num
    window_slots = split.window_slots(usual_room if is_usual else room, slots) if split else 0
    return Limits(slots, longest, tuple(notes), window_slots)
