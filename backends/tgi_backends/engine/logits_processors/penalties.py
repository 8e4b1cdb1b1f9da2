"""Rules that change the logits of the tokens that a sequence already holds.

Those logits are gathered once, each rule changes them in turn, and they are scattered back.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_backends.engine.logits_processors.base import LogitsProcessor, Target, Workspace
from tgi_backends.options.sampling import SamplingParams

if TYPE_CHECKING:
    from tgi_backends.engine.generation import Generation


class Seen(NamedTuple):
    """The tokens that sequences hold so far, as [sequences, longest length]. Padding repeats the first token."""

    scores: Tensor  # the logit of the token at that position, for a rule to change in place
    is_token: Tensor  # false for padding
    indices: Tensor  # where that logit is in `flat_logits`; flat too
    spare_floats: Tensor
    spare_flags: Tensor
    # Of other shapes.
    flat_logits: Tensor
    positions: Tensor
    lengths: Tensor
    prompt_lengths: Tensor

    def occurrences(self, counted: Tensor) -> Tensor:
        """How often each position's token is among the `counted` positions of its sequence.

        The counts are added up in the logits themselves, which `scores` will overwrite.
        """
        counts = self.spare_floats.copy_(counted).view(-1)
        self.flat_logits.index_fill_(0, self.indices, 0).index_add_(0, self.indices, counts)
        torch.index_select(self.flat_logits, 0, self.indices, out=counts)
        return self.spare_floats


def _repetition(seen: Seen, penalty: Tensor) -> None:
    is_negative = torch.lt(seen.scores, 0, out=seen.spare_flags)
    multiplied = torch.mul(seen.scores, penalty, out=seen.spare_floats)
    torch.where(is_negative, multiplied, seen.scores.div_(penalty), out=seen.scores)


def _tgi_frequency(seen: Seen, penalty: Tensor) -> None:
    seen.scores.addcmul_(seen.occurrences(seen.is_token), penalty.div_(seen.lengths), value=-1)


def _openai_frequency_and_presence(seen: Seen, per_count: Tensor, presence: Tensor) -> None:
    is_output = torch.ge(seen.positions, seen.prompt_lengths, out=seen.spare_flags).logical_and_(seen.is_token)
    counts = seen.occurrences(is_output)
    seen.scores.addcmul_(counts, per_count, value=-1)
    seen.scores.addcmul_(counts.clamp_(max=1), presence, value=-1)


# In order, each with the fields of `SamplingParams` that it takes, as columns with a value for each sequence.
_RULES: dict[Callable[..., None], tuple[str, ...]] = {
    _repetition: ("repetition_penalty",),
    _tgi_frequency: ("frequency_penalty",),
    _openai_frequency_and_presence: ("count_penalty", "presence_penalty"),
}
_FIELDS = list(chain.from_iterable(_RULES.values()))
_penalties_of = attrgetter(*_FIELDS)
_OFF = _penalties_of(SamplingParams())


class Penalties(LogitsProcessor):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._runner, longest = workspace.model.runner, workspace.model.limits.max_seq_length
        device = self._runner.uploads.device
        # Each penalised sequence's tokens, by table row. They are on the device, since the host may lack the newest.
        self._history = torch.empty(workspace.max_sequences, longest, dtype=torch.int32, device=device)
        self._owners: dict[int, Generation] = {}
        self._positions = torch.arange(longest, device=device)

    @staticmethod
    def is_wanted(params: SamplingParams) -> bool:
        return _penalties_of(params) != _OFF

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        self._store_new_sequences(targets)
        together = self.workspace.size // max(one.length - one.generation.sequence.memory for one in targets)
        for first in range(0, len(targets), together):
            self._penalise(logits, targets[first : first + together])

    def _penalise(self, logits: Tensor, targets: list[Target]) -> None:
        row_list, generations, length_list, table_row_list, _ = zip(*targets, strict=True)
        rows, lengths, table_rows = np.array([row_list, length_list, table_row_list], np.int64)
        prompt_lengths = np.array([generation.sequence.prompt_length for generation in generations], np.int64)
        memory = np.array([generation.sequence.memory for generation in generations], np.int64)  # which is no text
        lengths, prompt_lengths = lengths - memory, prompt_lengths - memory
        last_tokens = np.fromiter(map(Target.last_token, targets), np.int32)
        values = chain.from_iterable([_penalties_of(generation.params) for generation in generations])
        penalties = np.fromiter(values, np.float32).reshape(-1, len(_FIELDS))
        starts = table_rows * self._history.shape[1]
        spans = np.stack([starts, lengths, prompt_lengths, rows * logits.shape[1]])
        *newest, span_columns, penalty_columns = self.workspace.upload(
            last_tokens, table_rows, starts + lengths - 1, spans[..., None], penalties.T[..., None]
        )
        self._store_last_tokens(*newest)
        seen = self._gather(logits, int(lengths.max()), span_columns)

        columns = dict(zip(_FIELDS, penalty_columns.unbind(), strict=True))
        is_used = dict(zip(_FIELDS, (penalties != _OFF).any(0).tolist(), strict=True))
        for rule, names in _RULES.items():
            if any(map(is_used.get, names)):
                rule(seen, *map(columns.get, names))
        # A token that occurs twice writes the same value twice.
        seen.flat_logits.index_copy_(0, seen.indices, seen.scores.clamp_(-1e30, 1e30).view(-1))

    def _gather(self, logits: Tensor, longest: int, spans: Tensor) -> Seen:
        history_starts, lengths, prompt_lengths, logit_starts = spans.unbind()
        space, count = self.workspace, spans.shape[1]
        indices, tokens, scores, spare_floats, is_token, spare_flags = (
            buffer[: count * longest].view(count, longest)
            for buffer in (space.int64, space.int32, *space.floats, *space.flags)
        )
        flat_logits, flat, positions = logits.view(-1), indices.view(-1), self._positions[:longest]
        torch.lt(positions, lengths, out=is_token)
        torch.mul(positions, is_token, out=indices).add_(history_starts)
        torch.index_select(self._history.view(-1), 0, flat, out=tokens.view(-1))
        if space.model.spec.input_only_tokens:  # they count as the last with a logit, which Mllama keeps in reserve
            tokens.clamp_(max=logits.shape[1] - 1)
        torch.add(tokens, logit_starts, out=indices)
        torch.index_select(flat_logits, 0, flat, out=scores.view(-1))
        return Seen(scores, is_token, flat, spare_floats, spare_flags, flat_logits, positions, lengths, prompt_lengths)

    def _store_new_sequences(self, targets: list[Target]) -> None:
        for _, generation, _, table_row, _ in targets:
            if self._owners.get(table_row) is not generation or generation.history_row != table_row:
                self._owners[table_row], generation.history_row = generation, table_row
                self._runner.uploads.copy(
                    generation.sequence.tokens[generation.sequence.memory :], self._history[table_row]
                )

    def _store_last_tokens(self, known: Tensor, table_rows: Tensor, indices: Tensor) -> None:
        """Put each row's last token in its sequence's history: the `known` one, or if that is -1 the last sampled.

        A draft's rows so store the draft, and the token that replaces a rejected one overwrites it in the next step.
        """
        space, count = self.workspace, len(known)
        sampled = torch.index_select(self._runner.last_tokens, 0, table_rows, out=space.int32[:count])
        torch.where(torch.lt(known, 0, out=space.flags[0, :count]), sampled, known, out=sampled)
        self._history.view(-1).index_copy_(0, indices, sampled)
