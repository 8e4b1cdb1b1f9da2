"""What changes logits before a token is chosen: the watermark, penalties, biases and masks, in that order.

All of it works in buffers that are allocated once, on as many rows at a time as they hold.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_backends.engine.generation import Generation
from tgi_backends.models.runner import Runner
from tgi_backends.models.transfer import Mirror
from tgi_backends.options.kvargs import Kvargs

_WATERMARK_KEY = 15485863  # TGI's, so that its detectors work
_TOKENS_AT_ONCE = 1 << 20
_BIASES_AT_ONCE = 1 << 13


class Target(NamedTuple):
    """A row of logits that chooses token number `length` of a sequence."""

    row: int
    generation: Generation
    length: int
    table_row: int


class LogitsProcessors:
    def __init__(self, kvargs: Kvargs, eos_ids: frozenset[int], history_shape: tuple[int, int], runner: Runner) -> None:
        self._gamma, self._delta = kvargs.watermark_gamma, kvargs.watermark_delta
        self._eos_ids = sorted(eos_ids)
        self._last_tokens, self._uploads = runner.last_tokens, runner.uploads
        device = runner.uploads.device
        # The tokens of each penalised sequence, by table row. It is kept on the device, where the newest may be.
        self._history = torch.empty(history_shape, dtype=torch.int32, device=device)
        self._history_owners: dict[int, Generation] = {}
        self._mask_words = -(-runner.decoder.config.vocab_size // 32)
        is_end = np.isin(np.arange(32 * self._mask_words), self._eos_ids)
        self._all_but_ends = np.packbits(~is_end, bitorder="little").view(np.int32)
        self._room = room = max(_TOKENS_AT_ONCE, history_shape[1], 32 * self._mask_words)
        self._arguments = Mirror(runner.uploads, max(room // 32, 20 * runner.capacity.output_rows) + 64)
        self._indices = torch.arange(history_shape[1], device=device)
        self._bits = torch.from_numpy((1 << np.arange(32)).astype(np.int32)).to(device)
        self._places = torch.empty(room, dtype=torch.int64, device=device)
        self._words = torch.empty(room, dtype=torch.int32, device=device)
        self._floats = torch.empty(2, room, device=device)
        self._flags = torch.empty(2, room, dtype=torch.bool, device=device)

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        """`logits` must be contiguous."""
        if marked := [target for target in targets if target.generation.request.sampling.watermark]:
            previous = [generation.sequence.tokens[length - 1] for _, generation, length, _ in marked]
            masks = np.stack([_green_list(token, logits.shape[1], self._gamma) for token in previous])
            for target, green in zip(marked, self._unpack(masks, logits.shape[1]), strict=True):
                logits[target.row].add_(green, alpha=self._delta)
        if penalised := [target for target in targets if target.generation.is_penalised]:
            together = self._room // max(target.length for target in penalised)
            for first in range(0, len(penalised), together):
                self._penalise(logits, penalised[first : first + together])
        self._add_biases(logits, targets)
        if constrained := [target for target in targets if target.generation.matcher]:
            self._mask(logits, constrained)

    def _penalise(self, logits: Tensor, targets: list[Target]) -> None:
        self._store_prompts(targets)
        row_list, generations, length_list, table_row_list = zip(*targets, strict=True)
        rows, lengths, table_rows = np.array([row_list, length_list, table_row_list], np.int64)
        prompt_lengths = np.array([generation.sequence.prompt_length for generation in generations], np.int64)
        known = np.fromiter(map(_known_last, generations, length_list), np.int32)
        penalties = np.fromiter(chain.from_iterable(one.penalties for one in generations), np.float32).reshape(-1, 4).T
        penalties[1] /= lengths
        starts = table_rows * self._history.shape[1]
        spans = np.stack([starts, lengths, prompt_lengths, rows * logits.shape[1]])
        sent = self._arguments.put(known, table_rows, starts + lengths - 1, spans[..., None], penalties[..., None])
        self._store_newest(*sent[:3])
        (history_starts, ends, prompt_ends, row_starts), (repetition, frequency, per_count, presence) = sent[3:]

        count, longest = len(targets), int(lengths.max())
        places, seen, scores, other, present, flags = (
            buffer[: count * longest].view(count, longest)
            for buffer in (self._places, self._words, *self._floats, *self._flags)
        )
        flat_logits, flat_places, indices = logits.view(-1), places.view(-1), self._indices[:longest]
        # Padding repeats the first token and is not counted. Repeats of a token all write the same value.
        torch.lt(indices, ends, out=present)
        torch.mul(indices, present, out=places).add_(history_starts)
        torch.index_select(self._history.view(-1), 0, flat_places, out=seen.view(-1))
        torch.add(seen, row_starts, out=places)
        torch.index_select(flat_logits, 0, flat_places, out=scores.view(-1))

        def occurrences(counted: Tensor) -> Tensor:
            """Of each token among the `counted` ones of its row. They add up in the logits that `scores` replace."""
            flat_logits.index_fill_(0, flat_places, 0).index_add_(0, flat_places, other.copy_(counted).view(-1))
            torch.index_select(flat_logits, 0, flat_places, out=other.view(-1))
            return other

        torch.lt(scores, 0, out=flags)
        torch.mul(scores, repetition, out=other)
        torch.where(flags, other, scores.div_(repetition), out=scores)
        if penalties[1].any():
            scores.addcmul_(occurrences(present), frequency, value=-1)
        if penalties[2:].any():
            in_output = occurrences(torch.ge(indices, prompt_ends, out=flags).logical_and_(present))
            scores.addcmul_(in_output, per_count, value=-1)
            scores.addcmul_(in_output.clamp_(max=1), presence, value=-1)
        flat_logits.index_copy_(0, flat_places, scores.clamp_(-1e30, 1e30).view(-1))

    def _store_prompts(self, targets: list[Target]) -> None:
        for _, generation, _, table_row in targets:
            if self._history_owners.get(table_row) is not generation or generation.history_row != table_row:
                self._history_owners[table_row], generation.history_row = generation, table_row
                self._uploads.copy(generation.sequence.tokens, self._history[table_row])

    def _store_newest(self, known: Tensor, table_rows: Tensor, places: Tensor) -> None:
        """Append each sequence's last token to its history: the `known` one, or if that is -1 the last sampled."""
        sampled = torch.index_select(self._last_tokens, 0, table_rows, out=self._words[: len(known)])
        torch.where(torch.lt(known, 0, out=self._flags[0, : len(known)]), sampled, known, out=sampled)
        self._history.view(-1).index_copy_(0, places, sampled)

    def _add_biases(self, logits: Tensor, targets: list[Target]) -> None:
        places: list[int] = []
        biases: list[float] = []
        vocab_size = logits.shape[1]
        for row, generation, length, _ in targets:
            request = generation.request
            added = request.sampling.logit_bias
            if _is_too_short(generation, length) and not request.grammar:
                added = {**added, **{token: -np.inf for token in self._eos_ids if token < vocab_size}}
            if added:
                places += [row * vocab_size + token for token in added]
                biases += added.values()
        for first in range(0, len(places), _BIASES_AT_ONCE):
            part = slice(first, first + _BIASES_AT_ONCE)
            at, values = self._arguments.put(np.array(places[part], np.int64), np.array(biases[part], np.float32))
            logits.view(-1).index_add_(0, at, values)

    def _mask(self, logits: Tensor, targets: list[Target]) -> None:
        allowed = np.empty((len(targets), self._mask_words), np.int32)
        for words, (_, generation, length, _) in zip(allowed, targets, strict=True):
            try:
                generation.fill_mask(words)
            except ValueError as error:  # the matcher has met one of its limits
                generation.error = f"`grammar`: {error}"
                words[:] = -1
            if _is_too_short(generation, length):
                going_on = words & self._all_but_ends
                if going_on.any():  # a grammar that is complete allows nothing but the end
                    words[:] = going_on
        for target, banned in zip(targets, self._unpack(~allowed, logits.shape[1]), strict=True):
            logits[target.row].masked_fill_(banned, -torch.inf)

    def _unpack(self, masks: np.ndarray, vocab_size: int) -> Iterator[Tensor]:
        """Each row of bits as booleans on the device, to be used before the next is asked for."""
        together = self._room // (32 * self._mask_words)
        for first in range(0, len(masks), together):
            (words,) = self._arguments.put(masks[first : first + together])
            size = 32 * words.numel()
            torch.bitwise_and(words.view(-1, 1), self._bits, out=self._words[:size].view(-1, 32))
            flags = torch.ne(self._words[:size], 0, out=self._flags[0, :size])
            yield from flags.view(len(words), -1)[:, :vocab_size]


def _is_too_short(generation: Generation, length: int) -> bool:
    return length - generation.sequence.prompt_length < generation.request.min_new_tokens


def _known_last(generation: Generation, length: int) -> int:
    tokens = generation.sequence.tokens
    return tokens[length - 1] if length <= len(tokens) else -1


@lru_cache(64)
def _green_list(previous_token: int, vocab_size: int, gamma: float) -> np.ndarray:
    """As a bit for each token, in int32 words."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous_token)
    green = np.zeros(vocab_size + -vocab_size % 32, np.bool_)
    green[torch.randperm(vocab_size, generator=generator)[: int(gamma * vocab_size)].numpy()] = True
    return np.packbits(green, bitorder="little").view(np.int32)
