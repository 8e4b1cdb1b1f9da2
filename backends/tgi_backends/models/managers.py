"""LightLLM's `mem_manager` and `req_manager`, for callers of `TpPartModel.forward`. The engine does not use them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Indices = Tensor | Sequence[int] | int


class _Counted:
    """Reference counts, on the host."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._counts = np.zeros(size, np.int32)
        self._device = device

    def alloc(self, count: int) -> Tensor | None:
        """The lowest free indices, or None if there are too few."""
        chosen = self._unused()[:count]
        return self._take(chosen) if len(chosen) == count else None

    def free_all(self) -> None:
        self._counts[:] = 0

    def are_in_use(self, indices: np.ndarray) -> bool:
        return bool(((indices >= 0) & (indices < len(self._counts))).all() and self._counts[indices].all())

    def _unused(self) -> np.ndarray:
        return np.flatnonzero(self._counts == 0)

    def _take(self, chosen: np.ndarray) -> Tensor:
        self._counts[chosen] = 1
        return torch.from_numpy(chosen).to(self._device)

    def _add(self, indices: Indices, change: int) -> None:
        touched, times = np.unique(torch.as_tensor(indices, dtype=torch.int64).cpu().numpy(), return_counts=True)
        counts = self._counts[touched] + change * times
        if (counts < 0).any():
            raise ValueError(f"Index {touched[counts < 0][0]} is free already.")
        self._counts[touched] = counts


class MemoryManager(_Counted):
    def __init__(self, slots: int, kv_buffer: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(slots, device)
        self.size = slots
        self.kv_buffer = [layer[:slots] for layer in kv_buffer]
        self.mem_state = torch.from_numpy(self._counts)
        # By table row, the slots of images that cross-attention reads. Callers never see them: they go with the row.
        self.image_slots: dict[int, list[int]] = {}

    def free_all(self) -> None:
        super().free_all()
        self.image_slots.clear()

    def free_images(self, rows: Sequence[int]) -> None:
        for row in self.image_slots.keys() & rows:
            self.free(self.image_slots.pop(row))

    @property
    def can_use_mem_size(self) -> int:
        return len(self._unused())

    def alloc_contiguous(self, count: int) -> tuple[Tensor, int, int] | None:
        unused = self._unused()
        if not 0 < count <= len(unused):
            return None
        starts = unused[: len(unused) - count + 1]
        fitting = starts[unused[count - 1 :] - starts == count - 1]
        if not len(fitting):
            return None
        start = int(fitting[0])
        return self._take(np.arange(start, start + count)), start, start + count

    def add_refs(self, slots: Indices) -> None:
        self._add(slots, 1)

    def free(self, slots: Indices) -> None:
        self._add(slots, -1)

    decrease_refs = free


class RequestManager(_Counted):
    def __init__(self, table: Tensor, mem_manager: MemoryManager) -> None:
        super().__init__(len(table), table.device)
        self.req_to_token_indexs = table
        self.mem_manager = mem_manager
        # The table is large and starts uninitialised, so a row is cleared only when a request takes it.
        self._was_cleared = np.zeros(len(table), np.bool_)

    def alloc(self, count: int) -> Tensor | None:
        if (rows := super().alloc(count)) is not None:
            self.clear(rows.tolist())
        return rows

    def clear(self, rows: list[int]) -> None:
        self.req_to_token_indexs[rows] = -1
        self._was_cleared[rows] = True
        self.mem_manager.free_images(rows)

    def free_all(self) -> None:
        super().free_all()
        self.mem_manager.free_images(range(len(self._counts)))

    def holds(self, rows: list[int], lengths: list[int]) -> list[bool]:
        """Whether each row starts with that many slots that are in use. A caller may have written them there itself."""
        table = self.req_to_token_indexs[rows, : max(lengths, default=0)].cpu().numpy()
        return [
            not length or (self._was_cleared[row] and self.mem_manager.are_in_use(slots[:length]))
            for row, length, slots in zip(rows, lengths, table, strict=True)
        ]

    @property
    def can_use_req_size(self) -> int:
        return len(self._unused())

    def free(self, rows: Indices, slots: Indices) -> None:
        self.free_req(rows)
        self.free_token(slots)

    def free_req(self, rows: Indices) -> None:
        self._add(rows, -1)
        self.mem_manager.free_images(torch.as_tensor(rows).flatten().tolist())

    def free_token(self, slots: Indices) -> None:
        self.mem_manager.free(slots)
