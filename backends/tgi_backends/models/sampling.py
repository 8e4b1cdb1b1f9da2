"""The device's part in sampling, on fixed buffers, so that it can end a captured step."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_backends.models.plan import SamplingBatch
from tgi_backends.models.transfer import Mirror, Uploads
from tgi_backends.ops.interface import Ops, SamplingTensors
from tgi_backends.options.sampling import SamplingParams

GREEDY = (0.0, 0.0, 1.0, 1.0, 0.0)
_WORDS_PER_ROW = 9  # an int64 table row, a 64-bit noise key and five settings


def kernel_settings(params: SamplingParams) -> tuple[float, ...]:
    """A request's row of `SamplingTensors.settings`."""
    return (
        (params.temperature, params.top_k, params.top_p, params.typical_p, params.min_p) if params.samples else GREEDY
    )


class _Arrays(NamedTuple):
    table_rows: np.ndarray
    noise_keys: np.ndarray
    settings: np.ndarray


class DeviceSampler:
    """Picks a token from each row of `logits`, and keeps it in `last_tokens` as its sequence's next input."""

    def __init__(self, ops: Ops[Any, Any], uploads: Uploads, logits: Tensor, last_tokens: Tensor) -> None:
        self._ops, self._logits, self._last_tokens = ops, logits, last_tokens
        self._spare_row = len(last_tokens) - 1  # takes the tokens that no sequence keeps
        self._mirror = Mirror(uploads, _WORDS_PER_ROW * len(logits))
        token_ids = torch.zeros(len(logits), dtype=torch.int32, device=ops.device)
        logprobs = torch.zeros(len(logits), device=ops.device)
        self.results = cache(lambda rows: (token_ids[:rows], logprobs[:rows]))
        self.call = cache(self._call)
        self._arrays = cache(self._host_arrays)

    def run(self, batch: SamplingBatch) -> None:
        any_sampled, feeds_back = batch.settings is not None, batch.table_rows is not None
        if any_sampled or feeds_back:
            self.load(batch, batch.rows)
        self.call(batch.rows, any_sampled, feeds_back)()

    def load(self, batch: SamplingBatch | None, rows: int) -> None:
        """Set what `call(rows, ...)` reads. Rows past the batch are greedy, which leaves their logits as they are."""
        arrays = self._arrays(rows)
        arrays.table_rows[:], arrays.settings[:] = self._spare_row, GREEDY
        if batch and batch.table_rows is not None:
            arrays.table_rows[: batch.rows] = batch.table_rows
        if batch and batch.settings is not None:
            arrays.settings[: batch.rows], arrays.noise_keys[: batch.rows] = batch.settings, batch.noise_keys
        self._mirror.send(0, _WORDS_PER_ROW * rows)

    def _host_arrays(self, rows: int) -> _Arrays:
        table_rows, keys, settings = np.split(self._mirror.host[: _WORDS_PER_ROW * rows], [2 * rows, 4 * rows])
        return _Arrays(table_rows.view(np.int64), keys.view(np.uint64), settings.view(np.float32).reshape(rows, 5))

    def _call(self, rows: int, any_sampled: bool, feeds_back: bool) -> Callable[[], None]:
        words, keys, settings = self._mirror.tensor[: _WORDS_PER_ROW * rows].split([2 * rows, 2 * rows, 5 * rows])
        params = SamplingTensors(settings.view(torch.float32).view(rows, 5), keys.view(rows, 2), any_sampled)
        table_rows, (token_ids, logprobs) = words.view(torch.int64), self.results(rows)
        sample: Callable[[], None] = partial(self._ops.sample, self._logits[:rows], params, token_ids, logprobs)
        if self._ops.captures_any_shape:
            sample = self._ops.capture(sample)

        def sample_and_feed_back() -> None:
            sample()
            self._last_tokens.index_copy_(0, table_rows, token_ids)

        return sample_and_feed_back if feeds_back else sample
