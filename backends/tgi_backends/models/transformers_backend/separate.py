"""A transformers model run one sequence at a time on its own kind of cache, which suits any decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import signature
from itertools import pairwise
from typing import Any

from torch import Tensor

from tgi_backends.models.transformers_backend.network import TransformersNetwork
from tgi_backends.ops.interface import KvCache, Step

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _History:
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model takes it back by


class SeparateNetwork(TransformersNetwork):
    """It does not use our KV cache, so there is no prefix caching and no speculation."""

    keeps_caches = True  # otherwise every token is computed from the start

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._histories: dict[int, _History] = {}  # by table row
        self._holders: dict[int, _History] = {}  # by slot
        self._can_skip_logits = "logits_to_keep" in signature(self.model.forward).parameters

    def compute(self, step: Step, caches: Sequence[KvCache]) -> None:
        tokens, slots, wanted = step.token_ids.tolist(), step.slots.tolist(), step.output_rows.tolist()
        spans, done = pairwise(step.row_starts.tolist()), 0
        for (start, stop), row, length in zip(
            spans, step.table_rows.tolist(), step.cache_lengths.tolist(), strict=True
        ):
            if length == stop - start:
                self._histories[row] = _History()
            history = self._histories[row]
            history.tokens += tokens[start:stop]
            self._take_over(slots[start:stop], history)
            # A prompt's chunks only pile up: many models can continue a cache by no more than one token.
            if count := sum(start <= output < stop for output in wanted):
                self.outputs[done : done + count] = self._last_logits(history, count, step.token_ids)
                done += count

    def _take_over(self, slots: list[int], history: _History) -> None:
        """The scheduler reuses a slot only once its sequence has ended, so that one's cache can be freed."""
        for slot in slots:
            if (earlier := self._holders.get(slot)) and earlier is not history:
                earlier.cache = {}
            self._holders[slot] = history

    def _last_logits(self, history: _History, count: int, like: Tensor) -> Tensor:
        continues = history.cache and len(history.tokens) == history.computed + 1
        token_ids = like.new_tensor([history.tokens[-1:] if continues else history.tokens]).long()
        options = (history.cache if continues else {}) | ({"logits_to_keep": count} if self._can_skip_logits else {})
        output = self.model(input_ids=token_ids, use_cache=self.keeps_caches, return_dict=True, **options)
        history.computed = len(history.tokens)
        names = [name for name in _CACHE_NAMES if self.keeps_caches and name in output]
        history.cache = {name: output[name] for name in names[:1]}
        return output.logits[0, -count:, : self.spec.vocab_size]
