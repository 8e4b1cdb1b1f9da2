"""One rank's share of the adapters that are loaded while it serves.

Every rank gets the same calls between the same two steps. `engine/adapters.py` sees to that.
"""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from loguru import logger

from tgi_backends.checkpoints.adapter_dir import AdapterNotFound, locate_adapter
from tgi_backends.checkpoints.adapters import Adapter, read_shared_adapter
from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.common.cgroups import available_memory
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import some_of
from tgi_backends.hub.identity import Fingerprint
from tgi_backends.layers.adapters import Updates
from tgi_backends.layers.builder import MOST_LOADED_ADAPTERS
from tgi_backends.layers.decoder import Decoder
from tgi_backends.models.runner import Runner
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.shares import share_of

_SPARE_BYTES = 128 << 20  # that an adapter must leave free, for the steps
_NO_ROOM = "There is no memory for the adapter. Unload another, or start with a lower --max-batch-total-tokens."


class Reading(NamedTuple):
    """How the reading of an adapter's files ended on one rank."""

    path: str = ""  # from --lora-adapter-dir, with no link in it
    digest: str = ""
    problem: str = ""
    not_found: bool = False


class Loaded(NamedTuple):
    number: int  # that its tokens carry; a later adapter may get it again
    serial: int  # which none gets again, so that none finds this one's prefixes in the cache
    reading: Reading


class _Pending(NamedTuple):
    number: int
    reading: Future[Reading]
    packed: list[tuple[Updates, Any]]


class LoadedAdapters:
    def __init__(self, checkpoint: Checkpoint, kvargs: Kvargs, runner: Runner) -> None:
        assert isinstance(runner.decoder, Decoder)
        self.by_id: dict[str, Loaded] = {}
        self._checkpoint, self._kvargs, self._runner = checkpoint, kvargs, runner
        self._matrices = runner.decoder.adapted_matrices
        self._reader = ThreadPoolExecutor(1, "adapter files")
        self._pending: _Pending | None = None
        self._serials = itertools.count(1)

    def begin(self, path: str) -> None:
        """Read an adapter on another thread. Steps go on, and see nothing of it before `commit`."""
        taken = {loaded.number for loaded in self.by_id.values()}
        number = next(each for each in itertools.count(len(self._checkpoint.adapters) + 1) if each not in taken)
        packed: list[tuple[Updates, Any]] = []
        self._pending = _Pending(number, self._reader.submit(self._try_to_read, path, number, packed), packed)

    def wait(self) -> None:
        """Until this rank has read the files. Not for the thread that runs the steps."""
        assert self._pending
        self._pending.reading.result()

    def gather(self) -> list[Reading] | None:
        """Every rank's result, once all have one."""
        assert self._pending
        own = self._pending.reading
        results = self._runner.decoder.group.all_gather(own.result() if own.done() else None)
        return None if None in results else [Reading(*result) for result in results]

    def abandon(self) -> None:
        self._pending = None

    def commit(self, adapter_id: str) -> None:
        assert self._pending
        (number, reading, packed), self._pending = self._pending, None
        with self._runner.changing_layers():
            for updates, weights in packed:
                updates.loaded[number] = weights
        self.by_id[adapter_id] = Loaded(number, next(self._serials), reading.result())

    def remove(self, adapter_id: str) -> None:
        number = self.by_id.pop(adapter_id).number
        with self._runner.changing_layers():
            for matrix in self._matrices:
                for updates in matrix.updates:
                    updates.loaded.pop(number, None)

    def _try_to_read(self, path: str, number: int, packed: list[tuple[Updates, Any]]) -> Reading:
        try:
            return self._read(path, number, packed)
        except LoadError as error:
            return Reading(problem=str(error), not_found=isinstance(error, AdapterNotFound))
        except (MemoryError, torch.OutOfMemoryError):
            return Reading(problem=_NO_ROOM)
        except Exception as error:  # whatever the files hold, the ranks must go on serving
            logger.opt(exception=error).error("An adapter could not be read")
            return Reading(problem=f"The adapter could not be read ({type(error).__name__}: {error}). Save it again.")

    def _read(self, path: str, number: int, packed: list[tuple[Updates, Any]]) -> Reading:
        if len(self.by_id) >= MOST_LOADED_ADAPTERS:
            raise LoadError(f"{MOST_LOADED_ADAPTERS} adapters are loaded, which is the most. Unload one.")
        folder, path = locate_adapter(self._kvargs.lora_adapter_dir or "", path)
        fingerprint = _fingerprint(folder)
        checkpoint = self._checkpoint
        adapter = read_shared_adapter(str(folder), checkpoint.spec, dict(checkpoint.weights), checkpoint.tensors)
        _refuse_whole_modules(adapter, folder)
        self._require_room(adapter)
        for matrix in self._matrices:
            if updates := matrix.read(number, adapter.factors):
                if not all(_is_finite(one.down) and _is_finite(one.up) for one in updates):
                    raise LoadError(f"The adapter in {folder} has weights that are not finite. Load an earlier one.")
                packed += [(each, matrix.pack(updates, part)) for part, each in enumerate(matrix.updates)]
        if not fingerprint or fingerprint.changes():
            raise LoadError(f"{folder} changed while it was being read. Load it again once it is whole.")
        return Reading(path, "".join(fingerprint.digests.values()))

    def _require_room(self, adapter: Adapter) -> None:
        checkpoint, kvargs, ops = self._checkpoint, self._kvargs, self._runner.decoder.ops
        share = share_of(checkpoint, kvargs.tp_rank, kvargs.world_size)
        needed = adapter.size(share, checkpoint.spec.attention.head_dim) * ops.dtype.itemsize
        if ops.device.type == "cuda":
            free = torch.cuda.mem_get_info(ops.device)[0]
        else:
            free = available_memory() // kvargs.local_size
        if needed + _SPARE_BYTES > free:
            raise LoadError(_NO_ROOM)


def _fingerprint(folder: Path) -> Fingerprint | None:
    """None if a file is missing, which reading the adapter explains better."""
    try:
        return Fingerprint.take(folder, is_adapter=True)
    except OSError:
        return None


def _is_finite(weights: torch.Tensor) -> bool:
    return bool(weights.isfinite().all())


def _refuse_whole_modules(adapter: Adapter, folder: Path) -> None:
    """`layers/replacements.py` builds these into the layers as they load."""
    names = {one.spec.name for one in adapter.replacements.values()}
    names |= {one.spec.name for role, one in adapter.factors.items() if role == "embed"}
    if names:
        raise LoadError(
            f"The adapter in {folder} changes {some_of(sorted(names))}. One with `modules_to_save`, or with LoRA on "
            "the embedding, cannot be loaded into a running server. Name it in --lora-adapters at the start."
        )
