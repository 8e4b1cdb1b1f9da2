"""The ops interface on the C++ kernels. Calls are recorded, so that a whole pass is one call into C++."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from tgi_backends.ops.cpu import _kernels
from tgi_backends.ops.cpu.low_rank import PackedUpdates, pack_updates
from tgi_backends.ops.cpu.machine import available_levels, default_threads
from tgi_backends.ops.cpu.memory import map_zeros
from tgi_backends.ops.cpu.packing import ACTIVATIONS, PackedExperts, PackedMatrix, Packer
from tgi_backends.ops.cpu.program import NO_ROWS, OpCode, Program, float_word
from tgi_backends.ops.interface import (
    KV_DTYPES,
    ExpertBiases,
    HeadNorm,
    Heads,
    KvCache,
    LowRank,
    Norm,
    Ops,
    Routing,
    SamplingTensors,
    Scores,
    Step,
    WeightRows,
)
from tgi_backends.specs.model import Activation, ClampedSwiglu

# In the order of the C++ `CacheFormat`.
_CACHE_DTYPES = [torch.float32, torch.float16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.int16]
# In the order of the C++ `Scoring`.
_SCORINGS = ["softmax", "sigmoid", "sparsemixer"]


class _Precision(IntEnum):
    """As in `csrc/ops.h`."""

    ROUNDED = 0
    REFINED = 1
    EXACT = 2


class CpuOps(Ops[PackedMatrix, PackedExperts]):
    """Activations are float32, and a token's result is the same to the last bit whatever shares its step.

    With a 16-bit `dtype`, matmuls round their input to 8 bits for quantised weights, and to bfloat16 for bfloat16
    weights at the `avx512_bf16` level; `logits` keeps twice as many. On x86, other 16-bit weights and their
    inputs are rounded to scaled int16, which loses less than float16. With float32 nothing is rounded.
    One thread at a time may call the ops.
    """

    captures_any_shape = True

    def __init__(self, dtype: torch.dtype, threads: int | None = None, level: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.level = level or available_levels()[0]
        self.threads = threads or default_threads()
        self.name = f"cpu ({self.level}, {self.threads} thread{'s' if self.threads > 1 else ''})"
        executor = _kernels.Executor(self.level, self.threads)
        self._execute = partial(_execute, executor)
        uses_shorts = self.level.startswith("avx") and dtype != torch.float32
        has_own_kernel = (self.level, dtype) == ("avx512_bf16", torch.bfloat16)
        self._packer = Packer(dtype, executor.lanes, self._execute, uses_shorts and not has_own_kernel)
        self._shorts_per_vector = 2 * executor.lanes if uses_shorts else 0
        self.float_kv_format = "float16" if uses_shorts else None
        self._precision = _Precision.EXACT if dtype == torch.float32 else _Precision.ROUNDED
        self.program = Program()
        # While capturing: the programs so far, and between them the collectives, which run in Python.
        self._stretches: list[Callable[[], object]] | None = None

    def pack(
        self, parts: Sequence[WeightRows], bias: Tensor | None = None, activation: Activation | None = None
    ) -> PackedMatrix:
        return self._packer.stack(parts, bias, activation)

    def pack_gated(
        self, gate: WeightRows, up: WeightRows, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> PackedMatrix:
        return self._packer.gated(gate, up, bias, activation)

    def pack_experts(
        self,
        gates: Sequence[WeightRows],
        ups: Sequence[WeightRows],
        downs: Sequence[WeightRows],
        biases: ExpertBiases | None = None,
        clamp: ClampedSwiglu | None = None,
    ) -> PackedExperts:
        return self._packer.experts(gates, ups, downs, biases, clamp)

    def pack_by_head(self, weights: Tensor) -> PackedMatrix:
        return self._packer.by_head(weights)

    def pack_low_rank(self, updates: Sequence[LowRank]) -> PackedUpdates:
        return pack_updates(updates, torch.float32 if self.dtype == torch.float32 else torch.float16)

    def allocate_cache(self, slots: int, heads: Heads, kv_format: str | None = None) -> KvCache:
        """Laid out head by head. Beside 16-bit weights it is scaled int16 where that is faster, or else float16."""
        dtype = KV_DTYPES.get(kv_format or "", torch.float32 if self.dtype == torch.float32 else torch.float16)
        if self._shorts_per_vector and not (kv_format or heads.rotary or heads.size % self._shorts_per_vector):
            dtype = torch.int16
        vectors, size = heads.slot_shape
        scales = None if dtype.is_floating_point else _map_by_head(torch.float32, 2 * heads.kv, slots)
        return KvCache(_map_by_head(dtype, vectors, slots, size), scales, heads.rotary)

    def embed(self, token_ids: Tensor, matrix: PackedMatrix, first_id: int, out: Tensor) -> None:
        program = self.program
        rows = program.rows(out, width=matrix.inputs)
        ids = program.address(token_ids, torch.int32, rows[1])
        self.record(OpCode.EMBED, (ids, first_id, *self._panels(matrix), *rows))

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        program = self.program
        target = _, count, width, _ = program.rows(out)
        indices = program.address(rows, torch.int32, count)
        self.record(OpCode.TAKE_ROWS, (*program.rows(x, width=width), indices, *target))

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        program = self.program
        target = _, count, width, _ = program.rows(out)
        added = NO_ROWS if delta is None else program.rows(delta, count, width)
        weight, bias = (program.address(vector, torch.float32, width) for vector in (norm.weight, norm.bias))
        fields = (*program.rows(residual, count, width), *added, weight, bias, float_word(norm.eps), norm.centred)
        self.record(OpCode.ADD_NORM, (*fields, *target))

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None, clip: float | None = None) -> None:
        self.record(OpCode.SCALE, (*self.program.rows(x), *map(float_word, (factor, soft_cap or 0, clip or 0))))

    def linear(self, x: Tensor, matrix: PackedMatrix, out: Tensor) -> None:
        self._multiply(x, matrix, out, self._precision)

    def logits(self, x: Tensor, matrix: PackedMatrix, out: Tensor) -> None:
        self._multiply(x, matrix, out, max(self._precision, _Precision.REFINED))

    def linear_by_head(self, x: Tensor, matrices: PackedMatrix, out: Tensor) -> None:
        self._multiply(x, matrices, out, self._precision, by_head=True)

    def gated_linear(self, x: Tensor, matrix: PackedMatrix, out: Tensor) -> None:
        self.linear(x, matrix, out)  # the packed matrix knows that it is gated

    def add_low_rank(self, x: Tensor, adapters: Tensor, updates: PackedUpdates, out: Tensor) -> None:
        program, (inputs, table, weights) = self.program, updates
        source = program.rows(x, width=inputs)
        rows = (*source, *program.rows(out, source[1]), program.address(adapters, torch.int32, source[1]))
        addresses = (program.address(table, torch.int64, 0), len(table), program.address(weights, weights.dtype, 0))
        self.record(OpCode.ADD_LOW_RANK, (*rows, *addresses, weights.dtype == torch.float16))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        target = _, count, width, _ = self.program.rows(out)
        source = self.program.rows(x, count, width if x.shape == out.shape else 2 * width)
        self.record(OpCode.ACTIVATE, (*source, *target, ACTIVATIONS.index(activation)))

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: PackedExperts, routing: Routing, out: Tensor
    ) -> None:
        program, matrices, expert_count = self.program, experts.matrices, experts.matrices.parts // 3
        source = _, count, width, _ = program.rows(x, width=matrices.inputs)
        rows = (*source, *program.rows(router_logits, count, expert_count), *program.rows(out, count, width))
        correction = program.address(routing.correction, torch.float32, expert_count)
        picking = (routing.top_k, _SCORINGS.index(routing.scoring), correction, routing.groups, routing.groups_kept)
        weighting = (routing.normalise, float_word(routing.scale), routing.scales_inputs, float_word(routing.jitter))
        clamp = map(float_word, experts.clamp or (0, 0))
        self.record(OpCode.MIX_EXPERTS, (*rows, *picking, *weighting, *clamp, self._precision, *self._panels(matrices)))

    def add_gated(self, x: Tensor, gate_logits: Tensor | None, out: Tensor) -> None:
        program = self.program
        source = _, count, width, _ = program.rows(x)
        gates = NO_ROWS if gate_logits is None else program.rows(gate_logits, count, 1)
        self.record(OpCode.ADD_GATED, (*source, *gates, *program.rows(out, count, width)))

    def rope_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        slots: Tensor,
        cache: KvCache,
        heads: Heads,
        norm: HeadNorm | None,
        interleaved: bool = False,
    ) -> None:
        program = self.program
        source = program.rows(qkv, width=heads.qkv_width)
        fields = (
            *source,
            *(NO_ROWS if rotation is None else program.rows(rotation, source[1])),
            interleaved,
            program.address(slots, torch.int32, source[1]),
            *self._cache_and_heads(cache, heads),
            *self._head_weights(norm.query_weight if norm else None, heads.query, heads.size),
            *self._head_weights(norm.key_weight if norm else None, heads.kv, heads.size),
            *((float_word(norm.eps), norm.centred) if norm else (0, 0)),
        )
        self.record(OpCode.ROPE_STORE, fields)

    def attend(self, qkv: Tensor, step: Step, cache: KvCache, heads: Heads, scores: Scores, out: Tensor) -> None:
        program = self.program
        source = program.rows(qkv, width=heads.qkv_width)
        sequences = step.cache_lengths.numel()
        period, rate = scores.temperature or (0, 0)
        biases = 0 if scores.relative_bias is None else scores.relative_bias.shape[1] | 1
        fields = (
            *source,
            *program.rows(out, source[1], heads.query * heads.size),
            *self._cache_and_heads(cache, heads),
            sequences,
            program.address(step.row_starts, torch.int32, sequences + 1),
            program.address(step.cache_lengths, torch.int32, sequences),
            program.address(step.table_rows, torch.int32, sequences),
            program.address(step.slot_table, torch.int32, 0),
            *step.slot_table.shape,
            float_word(scores.scale),
            float_word(scores.soft_cap or 0),
            program.address(scores.slopes, torch.float32, heads.query),
            program.address(scores.sinks, torch.float32, heads.query),
            scores.window or 0,
            scores.chunk or 0,
            period,
            float_word(rate),
            program.address(scores.relative_bias, torch.float32, heads.query * biases),
            biases // 2,
            *program.ranges(scores.visible, source[1]),
        )
        self.record(OpCode.ATTEND, fields)

    def sample(self, logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
        program = self.program
        source = _, count, _, _ = program.rows(logits)
        fields = (
            *source,
            *(program.rows(params.settings, count, 5) if params.any_sampled else NO_ROWS),
            program.address(params.noise_keys if params.any_sampled else None, torch.int32, 2 * count),
            program.address(token_ids, torch.int32, count),
            program.address(logprobs, torch.float32, count),
        )
        self.record(OpCode.SAMPLE, fields)

    def collective(self, call: Callable[[], object]) -> None:
        if self._stretches is None:
            call()
        else:
            self._stretches += [self._end_stretch(), call]

    def run(self, forward: Callable[[], None]) -> None:
        self.capture(forward)()

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        if self._stretches is not None:
            return forward  # its calls join the capture that is under way
        stretches = self._stretches = []
        try:
            forward()
        finally:
            self._stretches = None
            stretches.append(self._end_stretch())
        return partial(_call_each, stretches)

    def record(self, code: OpCode, fields: Sequence[int]) -> None:
        """Add an op to `program`, and run it at once unless a capture is under way."""
        self.program.add(code, fields)
        if self._stretches is None:
            self._end_stretch()()

    def _multiply(
        self, x: Tensor, matrix: PackedMatrix, out: Tensor, precision: _Precision, by_head: bool = False
    ) -> None:
        source = self.program.rows(x, width=matrix.inputs)
        target = self.program.rows(out, source[1], matrix.outputs)
        self.record(OpCode.LINEAR, (*source, *target, precision, matrix.parts, by_head, *self._panels(matrix)))

    def _end_stretch(self) -> Callable[[], None]:
        program, self.program = self.program, Program()
        return partial(self._execute, program)

    def _panels(self, matrix: PackedMatrix) -> tuple[int, ...]:
        self.program.tensors += matrix.tensors
        return matrix.fields

    def _head_weights(self, weight: Tensor | None, heads: int, size: int) -> tuple[int, int]:
        stride = size if weight is not None and weight.dim() == 2 else 0
        return self.program.address(weight, torch.float32, size + (heads - 1) * stride), stride

    def _cache_and_heads(self, cache: KvCache, heads: Heads) -> tuple[int, ...]:
        data, scales = cache.data, cache.scales
        slots, kept_heads, size = data.shape
        if (kept_heads, size) != heads.slot_shape or (slots > 1 and data.stride() != (size, slots * size, 1)):
            raise ValueError("The cache was not allocated by these kernels for these heads")
        self.program.tensors += (data,) if scales is None else (data, scales)
        addresses = (data.data_ptr(), 0 if scales is None else scales.data_ptr())
        cache_format = _CACHE_DTYPES.index(data.dtype)
        strides = (heads.size if heads.rotary else slots * size, size)
        counts = (heads.query, heads.kv, heads.size, heads.group, heads.offset, heads.rotary)
        return (*addresses, cache_format, slots, *strides, *counts)


def _execute(executor: _kernels.Executor, program: Program) -> None:
    executor.run(*program.words.buffer_info())


def _call_each(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _map_by_head(dtype: torch.dtype, *shape: int) -> Tensor:
    """With huge pages, the first token would map two megabytes for every head of every layer."""
    data = map_zeros(torch.Size(shape).numel() * dtype.itemsize, huge_pages=False)
    return data.view(dtype).view(shape).transpose(0, 1)
