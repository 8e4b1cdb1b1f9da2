"""The rules that change logits before a token is sampled. Temperature and the filters are the sampling kernel's.

To add a rule, declare its parameter in `SamplingParams`, write a `LogitsProcessor`, and list it in `_IN_ORDER`.
"""

from torch import Tensor

from tgi_backends.engine.logits_processors.base import LogitsProcessor, Target, Workspace
from tgi_backends.engine.logits_processors.bias import LogitBias, MinLength
from tgi_backends.engine.logits_processors.grammar import GrammarMask
from tgi_backends.engine.logits_processors.penalties import Penalties
from tgi_backends.engine.logits_processors.watermark import Watermark
from tgi_backends.models.tppart import TpPartModel
from tgi_backends.options.sampling import SamplingParams

_IN_ORDER: tuple[type[LogitsProcessor], ...] = (Watermark, Penalties, LogitBias, MinLength, GrammarMask)


def processors_for(params: SamplingParams) -> list[type[LogitsProcessor]]:
    return [kind for kind in _IN_ORDER if kind.is_wanted(params)]


class LogitsProcessors:
    def __init__(self, model: TpPartModel, eos_ids: frozenset[int], max_sequences: int) -> None:
        workspace = Workspace(model, eos_ids, max_sequences)
        self._processors = {kind: kind(workspace) for kind in _IN_ORDER}

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        """Change `logits`, which must be contiguous, in place. Each processor gets all of its rows in one call."""
        wanting: dict[type[LogitsProcessor], list[Target]] = {kind: [] for kind in _IN_ORDER}
        for target in targets:
            for kind in target.generation.processors:
                wanting[kind].append(target)
        for kind, own in wanting.items():
            if own:
                self._processors[kind].apply(logits, own)
