"""One process's part in serving a model: rank 0 runs the engine, and the others run the steps that it sends."""

import gc
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tgi_backends.common.channel import report_fatal
from tgi_backends.common.heap import trim_heap
from tgi_backends.engine.adapters import ORDER, obey
from tgi_backends.engine.engine import Engine
from tgi_backends.layers.activity import ACTIVITY
from tgi_backends.models.families import load_model
from tgi_backends.models.plan import StepPlan
from tgi_backends.models.tppart import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.text.tokenizer import load_tokenizer


class Rank:
    def __init__(self, model: TpPartModel, engine: Engine | None) -> None:
        self.model = model
        self.engine = engine
        self._group = model.runner.decoder.group

    @torch.inference_mode()
    def follow(self) -> bool:
        """Return True when rank 0 closes, and False when a step fails or a rank is lost."""
        if self.model.runner.decoder.ops.device.type == "cpu":
            ACTIVITY.count_this_threads_time()
        try:
            while len(words := self._group.receive()):
                if words[0] == ORDER:
                    obey(self.model, words)
                else:
                    self.model.step(StepPlan.decode(words))
                ACTIVITY.steps += 1
        except RuntimeError as error:  # which is all that a collective says of a lost peer
            report_fatal(f"Stopping, after a failed step or the loss of another shard: {error}")
            return False
        return True

    def close(self) -> None:
        if self.engine:
            self.engine.close()
            if self._group.size > 1 and not self.engine.failure:
                with suppress(RuntimeError):  # the others may have gone first
                    self._group.send(np.zeros(0, np.int32))


def load_rank(kvargs: Mapping[str, Any] | Kvargs) -> Rank:
    """For a process that does nothing else: this also tunes its garbage collector and its threads."""
    model = load_model(kvargs)
    if model.runner.decoder.ops.device.type == "cuda":
        torch.set_num_threads(1)  # once woken, torch's threads spin on the cores that the engine and the router need
    engine = None
    if model.kvargs.tp_rank == 0:
        engine = Engine(model, load_tokenizer(model.kvargs.weight_dir))
    quieten_garbage_collector()
    trim_heap()  # of what reading the files has left
    return Rank(model, engine)


def quieten_garbage_collector() -> None:
    gc.freeze()  # a full collection over torch's objects would stall every stream for a tenth of a second
    gc.set_threshold(20_000)  # more objects than a step makes and frees, so that steps cause no collection
