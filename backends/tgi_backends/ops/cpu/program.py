"""Op calls written down as 64-bit words, which C++ then runs in one go. `csrc/ops.h` lists the fields of each."""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

NO_ROWS = (0, 0, 0, 0)


class OpCode(IntEnum):
    PACK = 0
    EMBED = 1
    TAKE_ROWS = 2
    ADD_NORM = 3
    LINEAR = 4
    MIX_EXPERTS = 5
    ADD_GATED = 6
    ROPE_STORE = 7
    ATTEND = 8
    SAMPLE = 9
    COLLECTIVE = 10
    ADD_LOW_RANK = 11
    ACTIVATE = 12
    SCALE = 13


class Program:
    """Holds on to every tensor whose address it has written down, and refuses one that the kernels would overrun."""

    def __init__(self) -> None:
        self.words = array("q")
        self.tensors: list[Tensor] = []
        # A pass names the same few buffers in every layer.
        self._described: dict[int, tuple[int, int, int, int]] = {}

    def add(self, code: OpCode, fields: Sequence[int]) -> None:
        self.words.fromlist([code, len(fields), *fields])

    def rows(self, tensor: Tensor, count: int | None = None, width: int | None = None) -> tuple[int, int, int, int]:
        """The fields of a float32 matrix: address, rows, columns, and the distance between rows."""
        fields = self._described.get(id(tensor))
        if fields is None:
            (height, columns), (stride, step) = tensor.shape, tensor.stride()
            if tensor.dtype != torch.float32 or not tensor.is_cpu or (step != 1 and columns > 1 and height > 0):
                raise ValueError(f"Expected contiguous rows of float32 on the CPU, not {_describe(tensor)}")
            self.tensors.append(tensor)
            fields = self._described[id(tensor)] = (tensor.data_ptr(), height, columns, stride)
        if (count is not None and count != fields[1]) or (width is not None and width != fields[2]):
            wanted = [fields[1] if count is None else count, fields[2] if width is None else width]
            raise ValueError(f"Expected the shape {wanted}, not {_describe(tensor)}")
        return fields

    def ranges(self, tensor: Tensor | None, count: int) -> tuple[int, int]:
        """The address of `count` pairs of int32, or null, and the distance between them."""
        if tensor is None:
            return 0, 0
        if tensor.dtype != torch.int32:
            raise ValueError(f"Expected int32, not {_describe(tensor)}")
        address, _, _, stride = self.rows(tensor.view(torch.float32), count, 2)
        return address, stride

    def address(self, tensor: Tensor | None, dtype: torch.dtype, count: int) -> int:
        """The address of at least `count` contiguous values, or null."""
        if tensor is None:
            return 0
        if tensor.dtype != dtype or tensor.numel() < count or not tensor.is_contiguous() or not tensor.is_cpu:
            raise ValueError(f"Expected {count} contiguous values of {dtype} on the CPU, not {_describe(tensor)}")
        self.tensors.append(tensor)
        return tensor.data_ptr()


def float_word(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
