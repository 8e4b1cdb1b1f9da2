"""What a logits processor is, and the memory that all of them work in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_backends.models.tppart import TpPartModel
from tgi_backends.models.transfer import Mirror
from tgi_backends.options.sampling import SamplingParams

if TYPE_CHECKING:
    from tgi_backends.engine.generation import Generation

_TOKENS_AT_ONCE = 1 << 20
_ADDS_AT_ONCE = 1 << 13
_ARGUMENT_WORDS_PER_ROW = 20  # the most that a processor uploads for one row, which is what the penalties do


class Target(NamedTuple):
    """A row of logits, from which the token that follows `length` tokens of a sequence will be sampled.

    The last of those tokens may be a draft's, which count as if they had been accepted. If they are not, the row's
    token is thrown away. So a processor must keep nothing from such a row that the next step would read.
    """

    row: int
    generation: "Generation"
    length: int
    table_row: int
    drafted: list[int]

    def last_token(self) -> int:
        """-1 if it is still on the device alone."""
        if self.drafted:
            return self.drafted[-1]
        tokens = self.generation.sequence.tokens
        return tokens[self.length - 1] if self.length <= len(tokens) else -1


class Workspace:
    """Buffers on the device, allocated once so that a step allocates nothing. Processors take turns in them."""

    def __init__(self, model: TpPartModel, eos_ids: frozenset[int], max_sequences: int) -> None:
        self.model, self.max_sequences = model, max_sequences
        self.eos_ids = sorted(token for token in eos_ids if token < model.vocab_size)
        self.mask_words = -(-model.vocab_size // 32)  # the int32 words that hold a bit for each token id
        self.size = size = max(_TOKENS_AT_ONCE, model.limits.max_seq_length, 32 * self.mask_words)
        uploads, rows = model.runner.uploads, model.runner.capacity.output_rows
        # Copies numpy arrays to the device in one transfer. They last until the next call.
        self.upload = Mirror(uploads, max(size // 32, _ARGUMENT_WORDS_PER_ROW * rows) + 64).put
        self.int64 = torch.empty(size, dtype=torch.int64, device=uploads.device)
        self.int32 = torch.empty(size, dtype=torch.int32, device=uploads.device)
        self.floats = torch.empty(2, size, device=uploads.device)
        self.flags = torch.empty(2, size, dtype=torch.bool, device=uploads.device)
        self._bits = torch.from_numpy((1 << np.arange(32)).astype(np.int32)).to(uploads.device)

    def add(self, logits: Tensor, indices: list[int], values: list[float]) -> None:
        """Add each value at its index in the flattened logits."""
        for first in range(0, len(indices), _ADDS_AT_ONCE):
            part = slice(first, first + _ADDS_AT_ONCE)
            at, added = self.upload(np.array(indices[part], np.int64), np.array(values[part], np.float32))
            logits.view(-1).index_add_(0, at, added)

    def unpack(self, masks: np.ndarray) -> Iterator[Tensor]:
        """Each row of bits as booleans on the device, to be used before the next is asked for."""
        together = self.size // (32 * self.mask_words)
        for first in range(0, len(masks), together):
            (words,) = self.upload(masks[first : first + together])
            size = 32 * words.numel()
            torch.bitwise_and(words.view(-1, 1), self._bits, out=self.int32[:size].view(-1, 32))
            flags = torch.ne(self.int32[:size], 0, out=self.flags[0, :size])
            yield from flags.view(len(words), -1)[:, : self.model.vocab_size]


class LogitsProcessor(ABC):
    """One rule, for all the rows of a step that want it. It must neither allocate on the device nor wait for it."""

    # Whether it reads a sequence's last token on the host, for which sampling must then wait.
    needs_last_token: ClassVar[bool] = False

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @staticmethod
    @abstractmethod
    def is_wanted(params: SamplingParams) -> bool: ...

    @abstractmethod
    def apply(self, logits: Tensor, targets: list[Target]) -> None: ...


def is_too_short(generation: "Generation", length: int) -> bool:
    """Whether a sequence of `length` tokens has yet to reach its `min_new_tokens`."""
    return length - generation.sequence.prompt_length < generation.params.min_new_tokens


def pack_bits(flags: np.ndarray) -> np.ndarray:
    """Booleans by token id, a multiple of 32 of them, as the bits of int32 words."""
    return np.packbits(flags, bitorder="little").view(np.int32)
