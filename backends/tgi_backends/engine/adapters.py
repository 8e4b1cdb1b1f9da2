"""Loading and unloading adapters on all ranks at once. Rank 0 sends orders between steps, on the steps' own channel."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tgi_backends.checkpoints.adapter_dir import AdapterNotFound
from tgi_backends.common.errors import LoadError
from tgi_backends.engine.loop import StepLoop
from tgi_backends.models.adapters import Reading
from tgi_backends.models.tppart import TpPartModel

ORDER = -1  # an order's first word; a step's is positive
_POLL_SECONDS = 0.05


def obey(model: TpPartModel, words: np.ndarray) -> Any:
    """An order is the name of a method of `LoadedAdapters`, and its arguments."""
    method, *arguments = json.loads(bytes(words[1:].tolist()))
    return getattr(model.loaded_adapters, method)(*arguments)


class AdapterControl:
    """For any thread but the engine's. `between_steps` runs a function there, and gives its result."""

    def __init__(self, model: TpPartModel, loop: StepLoop, between_steps: Callable[[Callable[[], Any]], Any]) -> None:
        self._model, self._loop, self._between_steps = model, loop, between_steps
        self._one_at_a_time = threading.Lock()

    def load(self, adapter_id: str, path: str, digest: str = "") -> Reading:
        """Raises LoadError, and changes nothing, unless every rank can load the same files, with `digest` if given."""
        if not (adapters := self._model.loaded_adapters):
            raise LoadError("Adapters cannot be loaded without --lora-adapter-dir.")
        with self._one_at_a_time:
            if (loaded := adapters.by_id.get(adapter_id)) and loaded.reading.digest == digest:
                return loaded.reading
            if loaded or adapter_id in self._model.adapter_ids:
                raise LoadError(f"An adapter has the id {adapter_id!r:.100} already. Choose another.")
            self._between_steps(lambda: self._order("begin", path))
            adapters.wait()
            while (readings := self._between_steps(lambda: self._order("gather"))) is None:
                time.sleep(_POLL_SECONDS)
            if error := _objection(readings, digest):
                self._between_steps(lambda: self._order("abandon"))
                raise error
            self._between_steps(lambda: self._change("commit", adapter_id))
            return adapters.by_id[adapter_id].reading

    def unload(self, adapter_id: str) -> None:
        """An unknown id is ignored. Requests that still use the adapter fail, so the router lets its own end first."""
        adapters = self._model.loaded_adapters
        with self._one_at_a_time:
            if adapters and adapter_id in adapters.by_id:
                self._between_steps(lambda: self._change("remove", adapter_id))

    def _change(self, method: str, adapter_id: str) -> None:
        self._loop.read_queued()  # capturing runs dummy steps through the buffers of the one that is queued
        self._order(method, adapter_id)
        self._loop.end_unloaded()

    def _order(self, *order: str) -> Any:
        words, group = np.array([ORDER, *json.dumps(order).encode()], np.int32), self._model.runner.decoder.group
        if group.size > 1:
            group.send(words)
        return obey(self._model, words)


def _objection(readings: list[Reading], digest: str) -> LoadError | None:
    for rank, reading in enumerate(readings):
        if reading.problem:
            kind = AdapterNotFound if reading.not_found else LoadError
            return kind(f"On shard {rank}: {reading.problem}" if rank else reading.problem)
    if len({reading.digest for reading in readings}) > 1:
        return LoadError("The shards read different files for the adapter. Copy the same ones to every host.")
    if digest and digest != readings[0].digest:
        return LoadError(f"The files of {readings[0].path} have changed since the adapter was loaded.")
    return None
