"""The logprobs of a prompt's tokens and of the top tokens, a few rows at a time in buffers allocated once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tgi_backends.models.runner import Runner
from tgi_backends.models.transfer import Mirror

_ROWS_AT_ONCE = 64
_MOST_TIES = 16  # extra top tokens to fetch, since TGI also lists those that tie with the last
_USUAL_TOP_N = 64  # a request for more makes the buffers grow


class Logprobs:
    def __init__(self, runner: Runner) -> None:
        self._device, self._most_rows = runner.uploads.device, runner.capacity.output_rows
        self._indices = Mirror(runner.uploads, 4 * self._most_rows + 8)
        rows = min(_ROWS_AT_ONCE, self._most_rows)
        self._logits, self._logprobs = torch.empty(2, rows, runner.decoder.spec.vocab_size, device=self._device)
        self._scores = torch.empty(self._most_rows, 1, device=self._device)
        self._allocate_top(_USUAL_TOP_N + _MOST_TIES)

    def score(self, logits: Tensor, scored: list[tuple[int, int]], out: Tensor) -> None:
        """For each (row, token), put that token's logprob in `out[row]`."""
        rows, tokens = self._indices.put(*np.array(scored, np.int64).T)
        tokens.clamp_(max=logits.shape[1] - 1)  # the score of a token that has no logit is not read
        scores = self._scores[: len(scored)]
        for part, logprobs in self._distributions(logits, rows):
            torch.gather(logprobs, 1, tokens[part, None], out=scores[part])
        out.index_copy_(0, rows, scores[:, 0])

    def top(self, logits: Tensor, top_rows: list[int], top_n: int) -> tuple[Tensor, Tensor]:
        """The ids and logprobs of each row's best tokens, best first."""
        count = min(top_n + _MOST_TIES, logits.shape[1])
        if count * self._most_rows > len(self._top_ids):
            self._allocate_top(count)
        ids, values = (flat[: len(top_rows) * count].view(-1, count) for flat in (self._top_ids, self._top_values))
        (rows,) = self._indices.put(np.array(top_rows, np.int64))
        for part, logprobs in self._distributions(logits, rows):
            torch.topk(logprobs, count, out=(values[part], ids[part]))
        return ids, values

    def _allocate_top(self, count: int) -> None:
        values = torch.empty(count * self._most_rows, device=self._device)
        self._top_ids, self._top_values = torch.empty_like(values, dtype=torch.int64), values

    def _distributions(self, logits: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for first in range(0, len(rows), len(self._logits)):
            count = min(len(self._logits), len(rows) - first)
            part = slice(first, first + count)
            chosen = torch.index_select(logits, 0, rows[part], out=self._logits[:count])
            yield part, torch.log_softmax(chosen, 1, out=self._logprobs[:count])
