"""Files saved by bitsandbytes: NF4 and FP4, whose scales may be quantised in turn, and LLM.int8()."""

import json
import math
from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.quantised.coded import CodedTensor, as_slice, read_values, split_bytes
from tgi_backends.checkpoints.quantised.parts import BYTES, FLOATS, UNSIGNED_BYTES, Parts
from tgi_backends.checkpoints.sources.stored import StoredTensor, bytes_of
from tgi_backends.common.settings import Settings

_STATES = {kind: f"weight.quant_state.bitsandbytes__{kind.lower()}" for kind in ("NF4", "FP4")}
# One of these comes with every quantised matrix.
MARKS = (*_STATES.values(), "weight.absmax", "SCB")
PARTS = (*MARKS, "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", "weight_format")
FLAGS = {"INT8": "bitsandbytes", "NF4": "bitsandbytes-nf4", "FP4": "bitsandbytes-fp4"}
_SMALLEST_BLOCK = 32
_LONGEST_STATE = 1 << 16


@dataclass(frozen=True)
class Nesting:
    """Double quantisation: a block's scale is `table[byte] x outer scale + offset`."""

    table: StoredTensor
    scales: StoredTensor
    size: int  # the blocks that share an outer scale
    offset: float

    def widen(self, codes: np.ndarray, blocks: range) -> np.ndarray:
        outer = read_values(self.scales).ravel()[np.arange(blocks.start, blocks.stop) // self.size]
        return read_values(self.table).ravel()[codes].astype(np.float32) * outer + np.float32(self.offset)


@dataclass(frozen=True)
class FourBitTensor(CodedTensor):
    """The matrix is stored as one long row, with the first of each two codes in a byte's high bits.

    So a block may run on into the next row. `group_size` then divides both the block and the row.
    """

    codes: StoredTensor  # one column, of bytes or of any wider type that they were viewed as
    scales: StoredTensor
    stored_block: int
    nesting: Nesting | None

    def _read(self, rows: range, columns: range) -> np.ndarray:
        per_item, count = 2 * self.codes.row_bytes, len(rows) * self.columns
        first, skipped = divmod(rows.start * self.columns, per_item)
        pairs = self.codes.read(first, first - (-(skipped + count) // per_item)).reshape(1, -1)
        codes = split_bytes(pairs << 4 | pairs >> 4)[0, skipped : skipped + count]
        return codes.reshape(len(rows), self.columns)[:, as_slice(columns)]

    def factors(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        per_block, groups = self.stored_block // self.group_size, self.groups
        block_of = np.arange(rows.start * groups, rows.stop * groups) // per_block
        blocks = range(rows.start * groups // per_block, -(-rows.stop * groups // per_block))
        scales = read_values(self.scales, blocks).ravel()
        if self.nesting:
            scales = self.nesting.widen(scales, blocks)
        by_group = scales[block_of - blocks.start].reshape(len(rows), groups)
        return by_group, np.zeros_like(by_group)


@dataclass(frozen=True)
class Int8Tensor(CodedTensor):
    codes: StoredTensor
    peaks: StoredTensor  # each row's largest magnitude, which became 127

    def _read(self, rows: range, columns: range) -> np.ndarray:
        return self.codes.read(rows.start, rows.stop, columns) ^ 0x80

    def factors(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        return read_values(self.peaks, rows).astype(np.float32) / 127, np.full((len(rows), 1), 128)


def is_declared(settings: Settings) -> bool:
    """The first releases of transformers that saved these settings wrote no `quant_method`."""
    if settings.has("quant_method"):
        return settings.word("quant_method") in ("bitsandbytes", "quantizationmethod.bits_and_bytes")
    return settings.has("load_in_4bit") or settings.has("load_in_8bit")


def find(parts: Parts) -> CodedTensor | None:
    """The tensors say everything, and the config is not asked: a model may keep one that is no longer true."""
    if len(parts.shape) != 2:
        return None
    if parts.has("SCB") and not parts.has("weight", FLOATS):
        return _find_int8(parts)
    kind = next((kind for kind, part in _STATES.items() if parts.has(part)), None)
    if not kind and parts.has("weight.absmax"):
        parts.refuse("weight.quant_state", "is missing")
    return _find_four_bits(parts, kind) if kind else None


def _find_int8(parts: Parts) -> CodedTensor:
    layout = parts.optional("weight_format", UNSIGNED_BYTES, ())
    if layout and read_values(layout).any():
        parts.refuse("weight_format", "names a GPU's own layout", "Save the model again with a current bitsandbytes")
    codes, peaks = parts.get("weight", BYTES, parts.shape), parts.get("SCB", FLOATS, (parts.rows,))
    return Int8Tensor(parts.shape, "INT8", parts.stem, parts.columns, None, codes, peaks)


def _find_four_bits(parts: Parts, kind: str) -> CodedTensor:
    state, count = _read_state(parts, _STATES[kind]), parts.rows * parts.columns
    if (shape := state.integers("shape")) != parts.shape:
        parts.refuse(_STATES[kind], f"gives the shape {list(shape)} instead of {list(parts.shape)}")
    types = (*UNSIGNED_BYTES, *BYTES, *FLOATS)
    codes = parts.get("weight", types, (-(-count // bytes_of(parts.get("weight", types).dtype, 2)), 1))
    block, nesting = state.integer("blocksize", least=_SMALLEST_BLOCK), None
    blocks = -(-count // block)
    if state.has("nested_blocksize"):
        size = state.integer("nested_blocksize")
        nesting = Nesting(
            parts.get("weight.nested_quant_map", FLOATS, (256,)),
            parts.get("weight.nested_absmax", FLOATS, (-(-blocks // size),)),
            size,
            state.number("nested_offset", above=-math.inf),
        )
    scales = parts.get("weight.absmax", UNSIGNED_BYTES if nesting else FLOATS, (blocks,))
    group = math.gcd(block, parts.columns)
    return FourBitTensor(parts.shape, kind, parts.stem, group, None, codes, scales, block, nesting)


def _read_state(parts: Parts, part: str) -> Settings:
    """A matrix's own settings, which are JSON in a tensor of bytes."""
    tensor = parts.get(part, UNSIGNED_BYTES)
    if tensor.is_stand_in:
        return Settings(_state_from_shapes(parts), parts.describe(part))
    try:
        values = json.loads(read_values(tensor).tobytes()) if 0 < tensor.size <= _LONGEST_STATE else None
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        parts.refuse(part, "does not hold a JSON object")
    return Settings(values, parts.describe(part))


def _state_from_shapes(parts: Parts) -> dict[str, object]:
    """Enough to check a model before it is downloaded. Block sizes are powers of two."""

    def block_size(count: int, scales: StoredTensor) -> int:
        return max(1 << (-(-count // max(scales.size, 1)) - 1).bit_length(), _SMALLEST_BLOCK)

    scales = parts.get("weight.absmax", (*FLOATS, *UNSIGNED_BYTES))
    state = {"shape": parts.shape, "blocksize": block_size(parts.rows * parts.columns, scales)}
    if outer := parts.optional("weight.nested_absmax", FLOATS):
        state |= {"nested_blocksize": block_size(scales.size, outer), "nested_offset": 0}
    return state
