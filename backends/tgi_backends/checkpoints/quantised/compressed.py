"""compressed-tensors, and FP8 checkpoints that are laid out like it: `[outputs, inputs]` codes beside scales."""

from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.quantised.coded import (
    CodedTensor,
    as_slice,
    read_values,
    split_words,
    words_around,
    words_for,
)
from tgi_backends.checkpoints.quantised.parts import BYTES, FLOATS, FP8_TYPES, INDICES, WORDS, Parts
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.settings import Settings
from tgi_backends.options.schemes import ALTERNATIVES

# Despite their names, the first two multiply the codes just as the third does. "scale_inv" is a stack of experts'.
_SCALES = ("weight_scale_inv", "scale_inv", "weight_scale")
PARTS = (*_SCALES, "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
_KINDS = (("int", 4), ("int", 8), ("float", 8))


@dataclass(frozen=True)
class CompressedTensor(CodedTensor):
    """Integer codes are stored as signed bytes, or packed into int32 words with half their range added."""

    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    rows_per_scale: int

    def _read(self, rows: range, columns: range) -> np.ndarray:
        if self.codes.dtype in WORDS:
            words, wanted = words_around(columns, self.bits)
            return split_words(self.codes.read(rows.start, rows.stop, words), self.bits)[:, wanted]
        codes = self.codes.read(rows.start, rows.stop, columns)
        return codes if self.dtype == "FP8" else codes ^ 0x80

    def factors(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        # A band is the rows that share scales. Each matrix of a stack starts a new one, unless one scale serves all.
        height = max(self.shape[-2], self.rows_per_scale)
        matrix, row = np.divmod(np.array(rows), height)
        bands = matrix * -(-height // self.rows_per_scale) + row // self.rows_per_scale
        scales, middle = read_values(self.scales).reshape(-1, self.groups)[bands], 1 << (self.bits - 1)
        if self.zeros is None:
            return scales, np.full(scales.shape, middle)
        zeros = read_values(self.zeros)
        if self.zeros.dtype in WORDS:
            return scales, split_words(zeros.T, self.bits).T[as_slice(rows)]
        return scales, zeros[bands].astype(np.int16) + middle


class CompressedReader:
    """The config gives only the possible group and block sizes. Each matrix's own tensors say how it is quantised."""

    def __init__(self, settings: Settings) -> None:
        self._group_sizes: list[int] = []
        self._blocks = [settings.integers("weight_block_size")]
        if settings.word("format", "dense") not in _FORMATS:
            settings.refuse("format", f"only its int4, int8 and FP8 forms are supported. Instead, {ALTERNATIVES}")
        if settings.section("sparsity_config").word("format", "dense") != "dense":
            settings.refuse("sparsity_config", f"sparse storage is not supported. Instead, {ALTERNATIVES}")
        if settings.section("transform_config").values:
            settings.refuse("transform_config", f"rotated weights are not supported. Instead, {ALTERNATIVES}")
        groups = settings.section("config_groups")
        for name, group in groups.values.items():
            # A list stands for a preset, such as W8A8.
            if not isinstance(group, list) and (weights := groups.section(name).section("weights")).values:
                self._allow(weights)

    def _allow(self, weights: Settings) -> None:
        if (weights.word("type", "int"), weights.integer("num_bits", 8)) not in _KINDS:
            weights.refuse("num_bits", f"only int4, int8 and FP8 are supported. Instead, {ALTERNATIVES}")
        weights.choice("strategy", ("tensor", "channel", "group", "block"))
        self._group_sizes.append(weights.integer("group_size", -1, least=-1))
        sides = weights.word("block_structure").split("x")  # older releases wrote "128x128"
        is_text = all(map(str.isdecimal, sides))
        self._blocks.append(tuple(map(int, sides)) if is_text else weights.integers("block_structure"))

    def find(self, parts: Parts) -> CodedTensor | None:
        rows, columns, shape = parts.rows, parts.columns, parts.shape
        if parts.has("weight_packed"):
            codes = parts.get("weight_packed", WORDS, (rows, words_for(columns, 4)), (rows, words_for(columns, 8)))
            kind = "INT4" if codes.columns == words_for(columns, 4) else "INT8"
        elif parts.has("weight", [*BYTES, *FP8_TYPES]):
            codes = parts.get("weight", [*BYTES, *FP8_TYPES], shape)
            kind = "INT8" if codes.dtype in BYTES else "FP8"
        else:
            return None
        name = next(filter(parts.has, _SCALES), "weight_scale")
        scales = parts.get(name, FLOATS)
        height, size = self._extent_of_a_scale(parts, name, scales)
        zeros = None
        if kind != "FP8" and parts.has("weight_zero_point", WORDS):
            zeros = parts.get("weight_zero_point", WORDS, (words_for(rows, int(kind[-1])), scales.columns))
        elif kind != "FP8":
            zeros = parts.optional("weight_zero_point", BYTES, scales.shape)
        index = parts.optional("weight_g_idx", INDICES, (columns,))
        return CompressedTensor(shape, kind, parts.stem, size, index, codes, scales, zeros, height)

    def _extent_of_a_scale(self, parts: Parts, name: str, scales: StoredTensor) -> tuple[int, int]:
        """How many rows and columns share one scale."""
        if scales.size == 1:
            return parts.rows, parts.columns
        *stack, rows, columns = parts.shape
        if stack and scales.shape in ((*stack,), (*stack, 1), (*stack, 1, 1)):
            return rows, columns
        if parts.is_transposed_stack:
            parts.refuse(name, "has several scales for each of these experts", f"Instead, {ALTERNATIVES}")
        for block in self._blocks:
            if len(block) == 2 and all(block):
                height, size = block
                bands, groups = -(-rows // height), -(-columns // size)
                if scales.shape in ((*stack, bands, groups), (*stack, bands, 1, groups, 1)):  # the second is ModelOpt's
                    return min(height, rows), size
        if scales.shape == (*stack, rows):
            return 1, columns
        parts.get(name, FLOATS, (*stack, rows, scales.columns), (*stack, rows))
        return 1, parts.group_size(name, scales.columns, self._group_sizes)
