"""LoRA adapters' weights, laid out as `Update` in `csrc/ops.h` describes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.ops.interface import LowRank

_COLUMNS = 32


class PackedUpdates(NamedTuple):
    inputs: int
    table: Tensor  # one `Update` in each row
    weights: Tensor


def pack_updates(updates: Sequence[LowRank], dtype: torch.dtype) -> PackedUpdates:
    table, pieces, start = [], [], 0
    for update in updates:
        (rank, inputs), outputs = update.down.shape, len(update.up)
        down = functional.pad(update.down, (0, -inputs % _COLUMNS, 0, rank % 2))
        up = functional.pad(update.up, (0, rank % 2, 0, -outputs % _COLUMNS)).unflatten(0, (-1, _COLUMNS)).mT
        table.append([update.adapter, update.first_output, outputs, len(down), start, start + down.numel()])
        pieces += [down.flatten().to(dtype), up.flatten().to(dtype)]
        start += down.numel() + up.numel()
    return PackedUpdates(inputs, torch.tensor(table), torch.cat(pieces))
