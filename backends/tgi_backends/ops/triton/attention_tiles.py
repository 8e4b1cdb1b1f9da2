"""The tile sizes worth timing for attention on each kind of GPU. The best guess comes first."""

from functools import cache
from typing import NamedTuple

from tgi_backends.ops.interface import Heads
from tgi_backends.ops.triton.launch import Gpu, power_of_two

_WIDEST_HEAD = 256  # only latents are wider


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    blocks_ahead: int  # of the cache, on their way to shared memory while one is worked on

    @property
    def stages(self) -> int:
        """Triton shares its stages between the load of a block's slots and the loads that depend on it."""
        return 2 * self.blocks_ahead + 1


def padded_size(heads: Heads) -> int:
    return max(power_of_two(heads.size), 16)


@cache
def short_tiles(heads: Heads, element_size: int, gpu: Gpu) -> dict[str, Tiles]:
    """For decoding and drafts, which are memory-bound. All hold the same number of queries."""
    if heads.size > _WIDEST_HEAD:
        return _latent_tiles(16 if heads.group <= 16 else 32, element_size, gpu)
    if not _has_tensor_cores(element_size, gpu):
        return _named(Tiles(min(max(power_of_two(heads.group), 4), 16), 32 if heads.size <= 128 else 16, 4, 0))
    queries = min(max(power_of_two(heads.group), 16), 32)
    keys = min(8192 // padded_size(heads), 64)
    wide, narrow = Tiles(queries, keys, 4, 2), Tiles(queries, keys // 2, 2, 2)
    # Several programs must fit a multiprocessor at once, so that one's start hides behind another's loads.
    return _named(wide, narrow) if gpu.shared_memory >= 160 << 10 else _named(narrow, wide)


@cache
def long_tiles(heads: Heads, element_size: int, gpu: Gpu) -> dict[str, Tiles]:
    """For prompts, which are compute-bound."""
    if heads.size > _WIDEST_HEAD:
        return _latent_tiles(64 if gpu.capability == 90 else 32, element_size, gpu)
    channels, is_roomy = padded_size(heads), gpu.shared_memory >= 160 << 10
    if not _has_tensor_cores(element_size, gpu):
        return _named(Tiles(64, 32, 4, 0) if channels <= 32 else Tiles(32 if channels <= 128 else 16, 16, 8, 0))
    if channels > 128:
        return _named(Tiles(64 if is_roomy else 32, 32, 4, 2), Tiles(32, 16, 2, 2))
    keys = 64 if is_roomy or channels <= 64 else 32
    # The second lets two programs share a multiprocessor.
    return _named(Tiles(128, keys, 8, 2), Tiles(64, keys, 4, 2) if gpu.capability == 90 else Tiles(128, 32, 4, 2))


def _latent_tiles(queries: int, element_size: int, gpu: Gpu) -> dict[str, Tiles]:
    """Shared memory holds the queries and the blocks, and each of DeepSeek's vectors takes over a kilobyte of it."""
    if not _has_tensor_cores(element_size, gpu):
        return _named(Tiles(4, 16, 8, 0))
    narrow = Tiles(queries, 16, 4 if queries == 16 else 8, 2)
    return _named(narrow._replace(keys=32), narrow) if gpu.shared_memory >= 160 << 10 else _named(narrow)


def _has_tensor_cores(element_size: int, gpu: Gpu) -> bool:
    """Before sm_80, and for exact float32, Triton's dot is plain multiply-adds with its operands in registers."""
    return element_size == 2 and gpu.capability >= 80


def _named(*candidates: Tiles) -> dict[str, Tiles]:
    return {"{}x{} tiles, {} warps, {} ahead".format(*tiles): tiles for tiles in candidates}
