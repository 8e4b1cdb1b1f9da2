"""The tensors that one quantised matrix is stored as, checked against the matrix's shape."""

from collections.abc import Collection, Mapping
from typing import NoReturn

from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, PLAIN_TYPES, StoredTensor
from tgi_backends.common.errors import LoadError

# Stored types by kind. Words are int32 values that pack several quantised weights.
FLOATS = tuple(FLOAT_TYPES.values())
WORDS, BYTES, FP8_TYPES = ([name for name in PLAIN_TYPES if PLAIN_TYPES[name] == code] for code in ("i4", "i1", "u1"))
INDICES = [name for name in PLAIN_TYPES if name not in FP8_TYPES]


class Parts:
    """The tensors named `STEM.PART`, such as `model.layers.0.mlp.up_proj.qweight`."""

    def __init__(self, tensors: Mapping[str, StoredTensor], stem: str, shape: tuple[int, ...], origin: str) -> None:
        self.stem = stem
        self.rows, self.columns = shape
        self._tensors = tensors
        self._origin = origin

    def has(self, part: str, types: Collection[str] | None = None) -> bool:
        tensor = self._tensors.get(f"{self.stem}.{part}")
        return tensor is not None and (types is None or tensor.dtype in types)

    def get(self, part: str, types: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """The tensor, which must be of one of the `shapes`, if any are given."""
        if not self.has(part):
            self.refuse(part, "is missing")
        tensor = self._tensors[f"{self.stem}.{part}"]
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

    def refuse(self, part: str, problem: str) -> NoReturn:
        raise LoadError(
            f"{self.stem}.{part} in {self._origin} {problem}. Check that the config, with its quantisation settings, "
            "and the weights belong to the same model, and that no part is missing."
        )
