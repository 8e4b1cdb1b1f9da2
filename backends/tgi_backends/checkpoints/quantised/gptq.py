"""GPTQ and AWQ. Both store a matrix transposed, as int32 words of codes, beside scales and zero points."""

from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.quantised.coded import CodedTensor, read_values, split_words, words_around, words_for
from tgi_backends.checkpoints.quantised.parts import FLOATS, INDICES, WORDS, Parts
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.settings import Settings
from tgi_backends.options.schemes import ALTERNATIVES

PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word keeps each of its eight outputs


@dataclass(frozen=True)
class GptqTensor(CodedTensor):
    """A word holds consecutive inputs of one output; in `zeros`, consecutive outputs."""

    words: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor
    zero_offset: int  # 1 for the "gptq" format, which stores each zero point minus one, and 0 for "gptq_v2"
    borrows: bool  # GPTQModel subtracts that from whole words, so a zero point of 0 borrows from its neighbour

    def _read(self, rows: range, columns: range) -> np.ndarray:
        words, wanted = words_around(columns, self.bits)
        return split_words(read_values(self.words, words, rows).T, self.bits)[:, wanted]

    def factors(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        mask, offset = (1 << self.bits) - 1, self.zero_offset
        if self.borrows:
            zeros = self._by_output(self.zeros, rows, added=offset * 0xFFFFFFFF // mask)
        else:
            zeros = (self._by_output(self.zeros, rows) + np.uint8(offset)) & mask
        return read_values(self.scales, columns=rows).T, zeros

    def _by_output(self, packed: StoredTensor, outputs: range, rows: range | None = None, added: int = 0) -> np.ndarray:
        """Unpack a tensor whose words hold consecutive outputs, and transpose it to `[outputs, rows]`."""
        per_word = 32 // self.bits
        columns, wanted = words_around(outputs, self.bits)
        words = np.ascontiguousarray(read_values(packed, rows, columns).T).view(np.uint32) + np.uint32(added)
        codes = np.empty((len(words), per_word, words.shape[1]), np.uint8)
        for output in range(per_word):
            codes[:, output] = words >> (self.bits * self._place(output))
        codes &= (1 << self.bits) - 1
        return codes.reshape(len(words) * per_word, words.shape[1])[wanted]

    def _place(self, output: int) -> int:
        return output


@dataclass(frozen=True)
class AwqTensor(GptqTensor):
    """Every word holds eight outputs, the even ones first."""

    def _read(self, rows: range, columns: range) -> np.ndarray:
        return self._by_output(self.words, rows, columns)

    def _place(self, output: int) -> int:
        return _AWQ_NIBBLES[output]


class GptqReader:
    """Takes the settings of either method. The shape of each matrix's words tells the two apart."""

    def __init__(self, settings: Settings) -> None:
        def require(key: str, *supported: str) -> None:
            if settings.word(key, supported[0]).rpartition(".")[2] not in supported:
                settings.refuse(key, f"only {' or '.join(supported)} is supported. Instead, {ALTERNATIVES}")

        is_awq = settings.word("quant_method") == "awq" or settings.has("w_bit")
        require(settings.first_of("bits", "w_bit"), *(("4",) if is_awq else ("4", "8")))
        require("is_marlin_format", "false")
        layout = settings.first_of("checkpoint_format", "format")
        require(layout, "gptq", "gptq_v2", "gemm")
        if is_awq:
            require("version", "gemm", "exllama")  # "exllama" files are laid out as "gemm" ones are
        self._zero_offset = 0 if settings.word(layout) == "gptq_v2" else 1
        self._borrows = "gptqmodel" in str(settings.section("meta").values.get("quantizer")).lower()
        self._group_size = settings.integer(settings.first_of("group_size", "q_group_size"), -1, least=-1)

    def find(self, parts: Parts) -> CodedTensor | None:
        if parts.is_stack or not parts.has("qweight"):
            return None
        rows, columns = shape = parts.rows, parts.columns
        layouts = {
            (words_for(columns, 4), rows): (GptqTensor, 4, self._zero_offset),
            (words_for(columns, 8), rows): (GptqTensor, 8, self._zero_offset),
            (columns, words_for(rows, 4)): (AwqTensor, 4, 0),
        }
        words = parts.get("qweight", WORDS, *layouts)
        kind, bits, zero_offset = layouts[words.shape[0], words.shape[1]]
        groups = (*parts.get("scales", FLOATS).shape, 1)[0]
        scales = parts.get("scales", FLOATS, (groups, rows))
        size = parts.group_size("scales", groups, [self._group_size])
        zeros = parts.get("qzeros", WORDS, (groups, words_for(rows, bits)))
        index = parts.optional("g_idx", INDICES, (columns,))
        return kind(shape, f"INT{bits}", parts.stem, size, index, words, scales, zeros, zero_offset, self._borrows)
