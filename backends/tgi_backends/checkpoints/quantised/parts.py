"""The tensors that one quantised matrix is stored as, checked against the matrix's shape."""

import math
from collections.abc import Collection, Mapping
from typing import NoReturn

from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, PLAIN_TYPES, StoredTensor
from tgi_backends.checkpoints.sources.transposed import Transposed
from tgi_backends.common.errors import LoadError
from tgi_backends.specs.weights import WeightSpec

# Stored types by kind. Words are int32 values that pack several quantised weights.
FLOATS = tuple(FLOAT_TYPES.values())
WORDS, BYTES, UNSIGNED_BYTES, FP8_TYPES = (
    [name for name in PLAIN_TYPES if PLAIN_TYPES[name] == code] for code in ("i4", "i1", "B", "u1")
)
INDICES = [name for name in PLAIN_TYPES if name not in FP8_TYPES]
_SAME_MODEL = (
    "Check that the config, with its quantisation settings, and the weights belong to the same model, and that no "
    "part is missing"
)


class Parts:
    """The tensors named `STEM.PART`, such as `model.layers.0.mlp.up_proj.qweight`.

    A stack of experts' matrices is no module, so its parts are named `STEM_PART`, and its "weight" is `STEM` itself.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor], spec: WeightSpec, origin: str) -> None:
        self.stem, self.shape = spec.name.removesuffix(".weight"), spec.stored_shape
        self.rows, self.columns = math.prod(self.shape[:-1]), self.shape[-1]
        self.is_stack = self.stem == spec.name
        self.is_transposed_stack = self.is_stack and spec.transposed
        self._tensors = tensors
        self._origin = origin

    def name(self, part: str) -> str:
        if self.is_stack:
            return self.stem if part == "weight" else f"{self.stem}_{part}"
        return f"{self.stem}.{part}"

    def describe(self, part: str) -> str:
        return f"{self.name(part)} in {self._origin}"

    def has(self, part: str, types: Collection[str] | None = None) -> bool:
        tensor = self._tensors.get(self.name(part))
        return tensor is not None and (types is None or tensor.dtype in types)

    def get(self, part: str, types: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """The tensor, which must be of one of the `shapes`, if any are given."""
        if not self.has(part):
            self.refuse(part, "is missing")
        tensor = self._tensors[self.name(part)]
        if self.is_transposed_stack and part == "weight":
            tensor = Transposed(tensor)
        if tensor.dtype not in types:
            self.refuse(part, f"is {tensor.dtype} instead of {' or '.join(filter(str.isupper, types))}")
        if shapes and tensor.shape not in shapes:
            self.refuse(part, f"is {list(tensor.shape)} instead of {' or '.join(str(list(one)) for one in shapes)}")
        return tensor

    def optional(self, part: str, types: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor | None:
        return self.get(part, types, *shapes) if self.has(part) else None

    def group_size(self, part: str, groups: int, declared: Collection[int]) -> int:
        """Configs may override the size for some matrices, in ways of their own, so the tensors decide."""
        sizes = (*declared, self.columns // max(groups, 1))
        size = next((size for size in sizes if size > 0 and -(-self.columns // size) == groups), None)
        if size is None:
            self.refuse(part, f"has {groups} groups, which do not fit {self.columns} columns")
        return size

    def refuse(self, part: str, problem: str, remedy: str = _SAME_MODEL) -> NoReturn:
        raise LoadError(f"{self.describe(part)} {problem}. {remedy}.")
