"""Chooses and launches the attention kernels of a step: one for short sequences, and one or two for the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Heads, KvCache, Scores, Step
from tgi_backends.ops.reference import ReferenceOps, write_cache
from tgi_backends.ops.triton.attention_kernel import Parts, paged_attention
from tgi_backends.ops.triton.attention_tiles import Tiles, long_tiles, padded_size, short_tiles
from tgi_backends.ops.triton.attention_work import Tiling
from tgi_backends.ops.triton.flash_prompts import Staging, attend_staged, flash_serves, take_staging
from tgi_backends.ops.triton.kv_cache import view_cache
from tgi_backends.ops.triton.launch import Gpu, ceil_div
from tgi_backends.ops.triton.online_softmax import view_scores
from tgi_backends.ops.triton.tuning import Trial, Tuner
from tgi_backends.ops.triton.workspace import Workspace

FLASH = "torch's flash attention"
_TRIAL_CACHE_BYTES = 64 << 20
_SHARES_PER_MULTIPROCESSOR = 2  # a launch's keys are divided into this many equal shares for each SM
# Programs that find no work cost time too. Past this many for each share, a program takes several tiles.
_MOST_PROGRAMS_PER_SHARE = 8


class _Load(NamedTuple):
    """A class of launches that are tuned as one."""

    name: str
    is_short: bool
    typical: Sequence[tuple[int, int]]  # each sequence's new tokens and cache length


_FEW_SHORT = _Load("few short sequences", True, [(1, 1000), (1, 600)])
_MANY_SHORT = _Load("many short sequences", True, [(1, 128 + 5 * n) for n in range(96)])
_FEW_TOKENS = _Load("few prompt tokens", False, [(128, 128), (80, 1000)])
_MANY_TOKENS = _Load("many prompt tokens", False, [(64, 300), (512, 1536), (448, 448)])


class _Call(NamedTuple):
    qkv: Tensor
    step: Step
    cache: KvCache
    heads: Heads
    scores: Scores
    out: Tensor


class Attention:
    def __init__(self, gpu: Gpu, workspace: Workspace, tuner: Tuner) -> None:
        self._gpu, self._workspace, self._tuner = gpu, workspace, tuner

    def attend(self, qkv: Tensor, step: Step, cache: KvCache, heads: Heads, scores: Scores, out: Tensor) -> None:
        call, sequences = _Call(qkv, step, cache, heads, scores, out), len(step.cache_lengths)
        self._serve(call, _FEW_SHORT if sequences <= 16 else _MANY_SHORT)
        if step.decode_count < sequences and step.longest_query > self._short_tokens(call):
            self._serve(call, _FEW_TOKENS if len(qkv) < 512 else _MANY_TOKENS)

    def _short_tokens(self, call: _Call) -> int:
        """A sequence is short if two small tiles hold it."""
        tiles = next(iter(short_tiles(call.heads, call.qkv.element_size(), self._gpu).values()))
        return max(2 * tiles.queries // call.heads.group, 1)

    def _serve(self, call: _Call, load: _Load) -> None:
        qkv, _, cache, heads, scores, out = call
        tiles = (short_tiles if load.is_short else long_tiles)(heads, qkv.element_size(), self._gpu)
        # Scratch memory is taken for every candidate, so that none needs more than warm-up has seen.
        shares = max(_SHARES_PER_MULTIPROCESSOR * self._gpu.multiprocessors // heads.kv, 1)
        parts = self._take_parts(heads, shares, max(each.queries for each in tiles.values()))
        launch = partial(self._launch, load.is_short, shares, parts)
        candidates = {name: partial(launch, each, None) for name, each in tiles.items()}
        if load is _MANY_TOKENS and flash_serves(qkv, out, heads, scores, self._gpu):
            staging = take_staging(self._workspace, heads, qkv.dtype)
            candidates[FLASH] = partial(launch, next(iter(tiles.values())), staging)

        shape = f"attention, {load.name}, {heads}, {qkv.dtype}, {cache.data.dtype} cache, {_describe(scores)}"
        make_trial = partial(_trial, load, candidates, heads, scores, qkv.dtype, cache.data.dtype, qkv.device)
        tokens = sum(tokens for tokens, _ in load.typical)
        chosen = self._tuner.choose(shape, list(candidates), make_trial, tokens)
        candidates[chosen](call)

    def _take_parts(self, heads: Heads, shares: int, queries: int) -> Parts:
        take, parts = self._workspace.take, 2 * shares
        return Parts(
            take("attention results", torch.float32, heads.kv, parts, queries, heads.size),
            take("attention totals", torch.float32, heads.kv, parts, queries),
            take("attention arrivals", torch.int32, heads.kv, parts),
        )

    def _launch(
        self, is_short: bool, shares: int, parts: Parts, tiles: Tiles, staging: Staging | None, call: _Call
    ) -> None:
        qkv, step, cache, heads, scores, out = call
        sequences, short_tokens = len(step.cache_lengths), self._short_tokens(call)
        tiling = Tiling(
            HEADS=tl.constexpr(heads.query),
            GROUP=tl.constexpr(heads.group),
            OFFSET=tl.constexpr(heads.offset),
            WINDOW=tl.constexpr(scores.window or scores.chunk or 0),
            QUERIES=tl.constexpr(tiles.queries),
            KEYS=tl.constexpr(tiles.keys),
            CHANNELS=tl.constexpr(padded_size(heads)),
            SHORT_TOKENS=tl.constexpr(short_tokens),
            SHORT=tl.constexpr(is_short),
            SHORTEST_SPLIT=tl.constexpr((128 if is_short else 512) // tiles.keys),
        )
        decoding_tiles = sequences * ceil_div(heads.group, tiles.queries)
        usual_tiles = decoding_tiles if is_short else ceil_div(len(qkv) * heads.group, tiles.queries)
        paged_attention[(heads.kv, min(usual_tiles + shares - 1, _MOST_PROGRAMS_PER_SHARE * shares))](
            qkv,
            qkv.stride(0),
            out,
            out.stride(0),
            step.row_starts,
            step.cache_lengths,
            step.table_rows,
            step.slot_table,
            step.slot_table.stride(0),
            sequences,
            shares,
            view_cache(cache, heads),
            view_scores(scores),
            parts,
            staging,
            tiling,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
        if staging is not None:
            attend_staged(qkv, staging, heads, scores, out)


def _describe(scores: Scores) -> str:
    """The options that change the compiled kernel, as the scale does not."""
    others = {
        "ALiBi": scores.slopes,
        f"chunk {scores.chunk}": scores.chunk,
        "sinks": scores.sinks,
        "temperature": scores.temperature,
        "relative bias": scores.relative_bias,
        "visible ranges": scores.visible,
    }
    used = [name for name, option in others.items() if option is not None]
    return ", ".join([f"window {scores.window}", f"soft cap {scores.soft_cap}", *used])


def _trial(
    load: _Load,
    candidates: Mapping[str, Callable[[_Call], None]],
    heads: Heads,
    scores: Scores,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    device: torch.device,
) -> Trial:
    """A typical step over a random cache. Sequences share slots where they would need too much memory."""
    tokens, lengths = zip(*load.typical, strict=True)
    slots = min(sum(lengths), _TRIAL_CACHE_BYTES // (2 * heads.kv * heads.size * dtype.itemsize))
    random = partial(torch.randn, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    integers = partial(torch.tensor, dtype=torch.int32, device=device)

    cache = KvCache.empty(slots, heads, cache_dtype, device)
    for some in torch.arange(slots, device=device).split(1024):
        write_cache(cache, some, random(len(some), *heads.slot_shape).float())
    table = (integers([0, *accumulate(lengths[:-1])])[:, None] + integers(range(max(lengths)))) % slots
    starts, unused = integers([0, *accumulate(tokens)]), integers([])
    step = Step(unused, unused, starts, integers(lengths), integers(range(len(tokens))), table, unused, 0, max(tokens))

    if scores.visible is not None:  # those are the step's that is being tuned for
        ranges = [(0, length) for count, length in load.typical for _ in range(count)]
        scores = replace(scores, visible=integers(ranges))
    qkv = random(sum(tokens), heads.qkv_width)
    qkv /= scores.scale * heads.size**0.5  # scores of about 1, since large ones would magnify a kernel's rounding
    expected = qkv.new_empty(len(qkv), heads.query * heads.size, dtype=torch.float32)
    out = torch.empty_like(expected, dtype=dtype)
    ReferenceOps(device, torch.float32).attend(qkv, step, cache, heads, scores, expected)

    def run(name: str) -> Tensor:
        candidates[name](_Call(qkv, step, cache, heads, scores, out))
        return out

    return Trial(run, expected)
