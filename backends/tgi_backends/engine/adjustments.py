"""What changes logits before a token is chosen: the watermark, penalties, biases and masks, in that order."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_backends.checkpoints.kvargs import Kvargs
from tgi_backends.engine.generation import Generation
from tgi_backends.models.transfer import upload

_WATERMARK_KEY = 15485863  # TGI's, so that its detectors work
_HISTORY_AT_ONCE = 1 << 20  # tokens, which bounds the memory that penalties take


class Target(NamedTuple):
    """A row of logits that chooses token number `length` of a sequence."""

    row: int
    generation: Generation
    length: int
    table_row: int


class Adjustments:
    def __init__(self, kvargs: Kvargs, eos_ids: frozenset[int], history_shape: tuple[int, int], last: Tensor) -> None:
        """`last` holds each table row's last sampled token, on the device."""
        self._gamma, self._delta = kvargs.watermark_gamma, kvargs.watermark_delta
        self._eos_ids = sorted(eos_ids)
        self._last_tokens = last
        self._device = last.device
        # The tokens of each penalised sequence, by table row. It is kept on the device, where the newest may be.
        self._history = torch.empty(history_shape, dtype=torch.int32, device=self._device)
        self._history_owners: dict[int, Generation] = {}

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        for row, generation, length, _ in targets:
            if generation.request.sampling.watermark:
                green = _green_list(generation.sequence.tokens[length - 1], logits.shape[1], self._gamma)
                logits[row, upload(green, np.int64, self._device)] += self._delta
        if penalised := [target for target in targets if target.generation.is_penalised]:
            together = max(_HISTORY_AT_ONCE // max(target.length for target in penalised), 1)
            for first in range(0, len(penalised), together):
                self._penalise(logits, penalised[first : first + together])
        self._add_biases(logits, targets)
        if constrained := [target for target in targets if target.generation.matcher]:
            self._mask(logits, constrained)

    def _penalise(self, logits: Tensor, targets: list[Target]) -> None:
        for _, generation, _, table_row in targets:
            if self._history_owners.get(table_row) is not generation or generation.history_row != table_row:
                self._history_owners[table_row], generation.history_row = generation, table_row
                tokens = generation.sequence.tokens
                self._history[table_row, : len(tokens)] = upload(tokens, np.int32, self._device)
        columns = [
            (row, table_row, length, generation.sequence.prompt_length, self._known_last(generation, length))
            for row, generation, length, table_row in targets
        ]
        rows, table_rows, lengths, prompt_lengths, known = upload(columns, np.int64, self._device)[:, :, None].unbind(1)
        self._history[table_rows, lengths - 1] = torch.where(known < 0, self._last_tokens[table_rows], known).int()
        penalties = upload([target.generation.penalties for target in targets], np.float32, self._device)
        repetition, frequency, per_count, presence = penalties[:, :, None].unbind(1)

        indices = torch.arange(max(target.length for target in targets), device=self._device)
        present = indices < lengths
        # Padding repeats the first token and is not counted. Repeats of a token all write the same value.
        seen = self._history[table_rows, indices * present].long()
        in_output = _occurrences(seen, present & (indices >= prompt_lengths), logits.shape[1])
        scores = logits[rows, seen]
        scores = torch.where(scores < 0, scores * repetition, scores / repetition)
        scores -= frequency * _occurrences(seen, present, logits.shape[1]) / lengths
        scores -= per_count * in_output + presence * (in_output > 0)
        logits[rows, seen] = scores.clamp(-1e30, 1e30)

    @staticmethod
    def _known_last(generation: Generation, length: int) -> int:
        tokens = generation.sequence.tokens
        return tokens[length - 1] if length <= len(tokens) else -1

    def _add_biases(self, logits: Tensor, targets: list[Target]) -> None:
        places: list[tuple[int, int]] = []
        biases: list[float] = []
        for row, generation, length, _ in targets:
            request = generation.request
            added = request.sampling.logit_bias
            # A grammar that is complete allows nothing but the end.
            if length - generation.sequence.prompt_length < request.min_new_tokens and not request.grammar:
                added = {**added, **{token: -np.inf for token in self._eos_ids if token < logits.shape[1]}}
            places += ((row, token) for token in added)
            biases += added.values()
        if places:
            rows, tokens = upload(places, np.int64, self._device).unbind(1)
            logits[rows, tokens] += upload(biases, np.float32, self._device)

    def _mask(self, logits: Tensor, targets: list[Target]) -> None:
        vocab_size = logits.shape[1]
        allowed = np.empty((len(targets), -(-vocab_size // 32)), np.int32)
        for words, (_, generation, _, _) in zip(allowed, targets, strict=True):
            try:
                generation.fill_mask(words)
            except ValueError as error:  # the matcher has met one of its limits
                generation.error = f"`grammar`: {error}"
                words[:] = -1
        banned = np.unpackbits((~allowed).view(np.uint8), axis=1, count=vocab_size, bitorder="little").view(np.bool_)
        for target, mask in zip(targets, upload(banned, np.bool_, self._device), strict=True):
            logits[target.row].masked_fill_(mask, -torch.inf)


def _occurrences(seen: Tensor, counted: Tensor, vocab_size: int) -> Tensor:
    """How often each entry of `seen` occurs among the `counted` entries of its row."""
    counts = torch.zeros(len(seen), vocab_size, device=seen.device)
    return counts.scatter_add_(1, seen, counted.float()).gather(1, seen)


@lru_cache(64)
def _green_list(previous_token: int, vocab_size: int, gamma: float) -> np.ndarray:
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous_token)
    return torch.randperm(vocab_size, generator=generator)[: int(gamma * vocab_size)].numpy()
