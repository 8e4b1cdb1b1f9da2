"""Compares each kernel that a model uses with the reference, since no one machine can test every processor or GPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.common.errors import LoadError
from tgi_backends.ops.compact import CompactOps
from tgi_backends.ops.interface import ExpertBiases, HeadNorm, LowRank, Norm, Ops, SamplingTensors, Scores, Step
from tgi_backends.ops.reference import read_cache, write_cache
from tgi_backends.ops.samples import Samples
from tgi_backends.ops.usage import MatrixUse, Usage, kernel_name, routing_of
from tgi_backends.specs.model import AttentionSpec, MoeSpec, NormSpec, Temperature
from tgi_backends.specs.positions import Alibi, RelativeBuckets, Rope

# The largest error in a token's result, relative to its norm.
# Wide enough for activations that are rounded to 8 bits; a wrong kernel misses by about 1.
_TOLERANCE = 0.1
_FP8_TOLERANCE = 0.2
_TOKENS = 19
_MANY_TOKENS = (150, 300)  # a GPU has other kernels for each of these
_PROMPT_TOKENS = 35  # more than the kernel for decoding and drafts ever takes
_INPUTS, _OUTPUTS = 256, 64
_LONGEST_CACHE = 300
# The model's own window, chunk or temperature period may be too long to show here.
_WINDOW = 12
_TEMPERATURE = Temperature(period=12, rate=0.5)
_VOCABULARY = 1000
_MOST_GAIN = 4096  # larger inputs could overflow float16
# Temperature, top_k, top_p, typical_p and min_p: a greedy row, then one for each filter.
_FILTERS = [[0, 0, 1, 1, 0], [1.5, 4, 1, 1, 0], [1.5, 0, 0.3, 1, 0], [1.5, 0, 1, 0.3, 0], [1.5, 0, 1, 1, 0.3]]

Results = Iterator[Tensor]


def check_ops(ops: Ops[Any, Any], usage: Usage) -> dict[str, str | None]:
    """For each kernel that the model uses, why it failed, or None."""
    reference, many_tokens = CompactOps(torch.device("cpu"), torch.float32), ops.device.type == "cuda"
    expectations = _Exercise(reference, usage, many_tokens).kernels()
    verdicts: dict[str, str | None] = {}
    for (name, run), (_, expect) in zip(_Exercise(ops, usage, many_tokens).kernels(), expectations, strict=True):
        expected = list(expect())
        try:
            failure = _compare(run(), expected, _FP8_TOLERANCE if "FP8" in name else _TOLERANCE)
        except Exception as error:  # compilers and drivers raise all kinds
            failure = describe(error)
            _require_working_gpu(ops.device, name)
        verdicts[name] = verdicts.get(name) or failure
    return verdicts


def describe(error: Exception) -> str:
    """A compiler's error quotes the source first and gives the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".") if lines else type(error).__name__


def _compare(results: Results, expected: list[Tensor], tolerance: float) -> str | None:
    for result, wanted in zip(results, expected, strict=True):
        errors = (result.to("cpu", torch.float32) - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(1e-3)
        if not (error := float(errors.max())) < tolerance:
            return f"it differs from the reference by {error:.0%}"
    return None


def _require_working_gpu(device: torch.device, name: str) -> None:
    """After an illegal access, every later CUDA call of the process fails, so nothing can stand in."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise LoadError(f"The `{name}` kernel crashed the GPU ({cause}). Pass `--kernels reference`.") from None


class _Exercise:
    """Runs each kernel on inputs of its own, so that a broken one fails no other."""

    def __init__(self, ops: Ops[Any, Any], usage: Usage, many_tokens: bool) -> None:
        self._ops = ops
        self._usage = usage
        self._token_counts = (1, _TOKENS, *_MANY_TOKENS) if many_tokens else (1, _TOKENS)

    def kernels(self) -> Iterator[tuple[str, Callable[[], Results]]]:
        """A name comes once for each way in which the model uses that kernel."""
        usage, spec = self._usage, self._usage.spec
        for use in sorted(usage.matrices, key=str):
            yield kernel_name(use.op, use.block_format), partial(getattr(self, use.op), Samples(self._ops), use)
        is_used = {
            "take_rows": True,
            "add_norm": bool(usage.norms),
            "scale": bool(usage.scalings),
            "linear_by_head": bool(usage.heads.rotary),
            "rope_store": True,
            "attend": True,
            "add_low_rank": usage.lora,
            "activate": usage.lora and bool(usage.dense_mlps),
            "add_gated": bool(usage.gates),
            "sample": spec.task == "generate",
        }
        for op in filter(is_used.get, is_used):
            yield op, partial(getattr(self, op), Samples(self._ops))

    def embed(self, samples: Samples, use: MatrixUse) -> Results:
        matrix = self._ops.pack([samples.weight(use, _OUTPUTS, _INPUTS, samples.order(use, _INPUTS))])
        ids, out = samples.integers(9, 10, 40, 9 + _OUTPUTS, 10 + _OUTPUTS), samples.activations(5, _INPUTS)
        self._run(self._ops.embed, ids, matrix, 10, out)  # the first and the last belong to other ranks
        yield out.clone()
        if (learned := self._usage.spec.learned_positions) and learned.offset:
            self._run(self._ops.embed, ids, matrix, -learned.offset, out)
            yield out

    def linear(self, samples: Samples, use: MatrixUse) -> Results:
        order = samples.order(use, _INPUTS)
        parts = [samples.weight(use, _OUTPUTS // 2, _INPUTS, order) for _ in range(2)]
        matrix = self._ops.pack(parts, samples.floats(_OUTPUTS) if use.biased else None, use.activation)
        for tokens in self._token_counts:
            x, out = samples.activations(tokens, _INPUTS), samples.activations(tokens, _OUTPUTS)
            logits = samples.floats(tokens, _OUTPUTS)
            self._run(self._ops.linear, x, matrix, out)
            self._run(self._ops.logits, x, matrix, logits)
            yield from (out, logits)

    def linear_by_head(self, samples: Samples) -> Results:
        matrices = self._ops.pack_by_head(samples.on_host(3, _OUTPUTS, _INPUTS) / 16)
        for tokens in self._token_counts:
            # Both are some columns of a wider buffer, as in the model.
            x, out = samples.activations(tokens, 3 * (_INPUTS + _OUTPUTS)).tensor_split([3 * _INPUTS], dim=1)
            self._run(self._ops.linear_by_head, x, matrices, out)
            yield out

    def gated_linear(self, samples: Samples, use: MatrixUse) -> Results:
        order = samples.order(use, _INPUTS)
        gate, up = (samples.weight(use, _OUTPUTS, _INPUTS, order) for _ in range(2))
        bias = samples.floats(2 * _OUTPUTS) if use.biased else None
        matrix = self._ops.pack_gated(gate, up, bias, use.activation or "silu")
        for tokens in self._token_counts:
            out = samples.activations(tokens, _OUTPUTS)
            self._run(self._ops.gated_linear, samples.activations(tokens, _INPUTS), matrix, out)
            yield out

    def mix_experts(self, samples: Samples, use: MatrixUse) -> Results:
        for moe in self._usage.moes:
            count = _enough_experts(moe)
            inner, outer = ([samples.order(use, _INPUTS) for _ in range(count)] for _ in range(2))
            gates, ups, downs = (
                [samples.weight(use, _INPUTS, _INPUTS, order) for order in orders] for orders in (inner, inner, outer)
            )
            biases = ExpertBiases(*samples.floats(3, count, _INPUTS) / 2) if use.biased else None
            experts = self._ops.pack_experts(gates, ups, downs, biases, moe.clamp)
            routing = routing_of(moe, samples.floats(count) / 4 if moe.corrected else None)
            # Small inputs show the slope of a clamped gate, and large ones its limit.
            for tokens, gain in product(self._token_counts, (1, _gain(moe.clamp.limit)) if moe.clamp else (1,)):
                x, out = (samples.activations(tokens, _INPUTS) for _ in range(2))
                logits = _router_logits(samples, tokens, count, moe.jitter).to(x.device)
                self._run(self._ops.mix_experts, gain * x, logits, experts, routing, out)
                yield out

    def take_rows(self, samples: Samples) -> Results:
        for make in (samples.activations, samples.floats):
            x, out = make(_TOKENS, 2 * _INPUTS), make(3, 2 * _INPUTS)
            self._run(self._ops.take_rows, x[:, _INPUTS:], samples.integers(2, 7, 18), out[:, :_INPUTS])
            yield out

    def add_norm(self, samples: Samples) -> Results:
        for spec, width in self._usage.norms:
            norm = Norm(samples.floats(width), spec.eps, samples.floats(width) if spec.biased else None, spec.centred)
            residual, delta, out = samples.activations(3, 3 * width).chunk(3, dim=1)
            residual += 2  # a mean for LayerNorm to subtract
            for added, target in ((delta, out), (None, out), (None, residual)):
                self._run(self._ops.add_norm, residual, added, norm, target)
                yield from (residual.clone(), out.clone())

    def scale(self, samples: Samples) -> Results:
        for factor, cap, clip, of_logits in self._usage.scalings:
            x = samples.floats(3, _VOCABULARY) if of_logits else samples.activations(3, _INPUTS)
            if limit := cap or clip:
                x *= _gain(2 * limit / abs(factor))
            self._run(self._ops.scale, x, factor, cap, clip)
            yield x

    def add_low_rank(self, samples: Samples) -> Results:
        updates = [
            LowRank(adapter, first, samples.on_host(rank, _INPUTS) / 16, samples.on_host(_OUTPUTS // 2, rank))
            for adapter, first, rank in ((1, 0, 8), (1, _OUTPUTS // 2, 8), (2, _OUTPUTS // 2, 5))
        ]
        packed = self._ops.pack_low_rank(updates)
        for tokens in self._token_counts:
            adapters = samples.integers(*((row + 1) % 3 for row in range(tokens)))
            x, out = samples.activations(tokens, _INPUTS), samples.activations(tokens, _OUTPUTS)
            self._run(self._ops.add_low_rank, x, adapters, packed, out)
            yield out

    def activate(self, samples: Samples) -> Results:
        for mlp in self._usage.dense_mlps:
            x, out = samples.activations(3, 2 * _INPUTS if mlp.gated else _INPUTS), samples.activations(3, _INPUTS)
            self._run(self._ops.activate, x, mlp.activation, out)
            yield out

    def add_gated(self, samples: Samples) -> Results:
        for is_gated in self._usage.gates:
            x, out = (samples.activations(_TOKENS, _INPUTS) for _ in range(2))
            self._run(self._ops.add_gated, x, samples.floats(_TOKENS, 1) if is_gated else None, out)
            yield out

    def rope_store(self, samples: Samples) -> Results:
        usage, heads = self._usage, self._usage.heads
        kinds = [_rope_options(layer.attention) for layer in usage.layers]
        for rope, qk_norm, over in dict.fromkeys(kinds or [(None, None, "head")]):
            cache = self._ops.allocate_cache(2 * _TOKENS, heads, usage.kv_format)
            slots = samples.permutation(2 * _TOKENS)[:_TOKENS].to(self._ops.device)
            qkv = samples.activations(_TOKENS, heads.qkv_width)
            angles = samples.floats(_TOKENS, ((rope.dims if rope else 0) or heads.size) // 2)
            rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if rope else None
            query, key = (samples.floats(count, heads.size) for count in (heads.query, heads.kv))
            if over == "head":
                query, key = query[0].clone(), key[0].clone()
            norm = qk_norm and HeadNorm(query, key, qk_norm.eps, qk_norm.centred)
            if norm and norm.centred:
                qkv += 2  # a mean to subtract
            self._run(self._ops.rope_store, qkv, rotation, slots, cache, heads, norm, bool(rope and rope.interleaved))
            stored = read_cache(cache, slots).flatten(1)
            yield from (qkv, stored)
            if heads.rotary:  # so few channels that an error in them could pass among the others
                yield from (qkv[:, -heads.rotary :], stored[:, -heads.rotary :])

    def attend(self, samples: Samples) -> Results:
        heads = self._usage.heads
        cache = self._ops.allocate_cache(_LONGEST_CACHE, heads, self._usage.kv_format)
        table = torch.stack([samples.permutation(_LONGEST_CACHE) for _ in range(3)]).to(self._ops.device)
        write_cache(cache, table[0], samples.floats(_LONGEST_CACHE, *heads.slot_shape))
        # Each sequence's new tokens and cache length: decoding alone, then beside a prompt's later chunk and a new one.
        for sequences in ([(1, _LONGEST_CACHE), (1, 5)], [(1, 70), (_PROMPT_TOKENS, 90), (3, 3)]):
            step, tokens = _step(samples, sequences, table, self._ops.captures_buckets), sum(n for n, _ in sequences)
            for scores in self._scores():
                # The scores' standard deviation. The first shows a wrong scale, and the second a dropped cap.
                for spread in filter(None, (2, scores.soft_cap)):
                    qkv = samples.activations(tokens, heads.qkv_width)
                    qkv *= _gain(spread / (scores.scale * heads.size**0.5))
                    qkv = functional.pad(qkv, (0, 0, 0, len(step.slots) - tokens), value=torch.nan)
                    out = qkv.new_zeros(len(qkv), heads.query * heads.size)
                    self._run(self._ops.attend, qkv, step, cache, heads, scores, out)
                    yield out[:tokens].clone()
                    if self._usage.spec.memory_size or self._usage.spec.longest_span(1):
                        ranges = [(length // 3, length) for count, length in sequences for _ in range(count)]
                        visible = step.slots.new_tensor(ranges + [(0, 0)] * (len(qkv) - tokens))
                        self._run(self._ops.attend, qkv, step, cache, heads, replace(scores, visible=visible), out)
                        yield out[:tokens]

    def sample(self, samples: Samples) -> Results:
        for rows in (1, len(_FILTERS)):
            logits, logprobs = 2 * samples.floats(rows, _VOCABULARY), samples.floats(rows)
            settings = torch.tensor(_FILTERS[:rows], dtype=torch.float32, device=self._ops.device)
            params = SamplingTensors(settings, samples.integers(*range(2 * rows)).view(rows, 2), any_sampled=rows > 1)
            token_ids = samples.integers(*[0] * rows)
            self._run(self._ops.sample, logits, params, token_ids, logprobs)
            yield (token_ids.cpu()[:, None] == torch.arange(_VOCABULARY)).float()
            yield from (logprobs.exp()[:, None], logits.softmax(-1))

    def _scores(self) -> list[Scores]:
        """Each kind of attention that the model uses. A transformers model's is not known yet, so all are tried."""
        if not self._usage.layers:
            return [Scores(0.3, cap, window=window) for cap, window in product((None, 30), (None, _WINDOW))]
        by_head = partial(torch.linspace, steps=self._usage.heads.query, device=self._ops.device)
        by_distance = by_head(1, 3)[:, None] * torch.arange(2 * _WINDOW + 1, device=self._ops.device).cos()
        return [
            Scores(
                one.scale,
                one.soft_cap,
                by_head(0.5, 0.1) if isinstance(one.positions, Alibi) else None,
                one.window and _WINDOW,
                one.chunk and _WINDOW,
                by_head(5, 2) if one.sinks else None,
                one.temperature and _TEMPERATURE,
                by_distance if isinstance(one.positions, RelativeBuckets) else None,
            )
            for one in dict.fromkeys(layer.attention for layer in self._usage.layers)
        ]

    def _run(self, op: Callable[..., None], *arguments: object) -> None:
        self._ops.run(partial(op, *arguments))


def _rope_options(attention: AttentionSpec) -> tuple[Rope | None, NormSpec | None, str]:
    """What `rope_store` does for a layer. A norm of all heads together is `add_norm`'s work."""
    rope = attention.positions if isinstance(attention.positions, Rope) else None
    return rope, None if attention.qk_norm_over == "all heads" else attention.qk_norm, attention.qk_norm_over


def _gain(wanted: float) -> float:
    """The nearest power of two, which scales an input exactly in every float type."""
    return min(2.0 ** round(math.log2(wanted)), _MOST_GAIN)


def _enough_experts(moe: MoeSpec) -> int:
    """Fewer than the model may have, to save time, but enough in the kept groups for a few to be passed over."""
    return min(moe.groups * max(math.ceil((moe.experts_per_token + 3) / moe.groups_kept), 3), moe.experts)


def _router_logits(samples: Samples, tokens: int, count: int, jitter: float) -> Tensor:
    """A quarter apart, and off centre, so that neither they nor sums of their sigmoids tie."""
    below_best = torch.stack([samples.permutation(count) / 4 for _ in range(tokens)])
    # With a jitter, the next logit is near enough to share a weight, and the one after it is not.
    return (0.37 / (2 * jitter) if jitter else 1.1) - below_best


def _step(samples: Samples, sequences: list[tuple[int, int]], table: Tensor, may_pad: bool) -> Step:
    """A step for `(new tokens, cache length)` pairs. With a prompt in it and `may_pad`, it is padded as for a graph."""
    counts, lengths = map(list, zip(*sequences, strict=True))
    tokens, decode_count, longest = sum(counts), counts.count(1), max(counts)
    table_rows = list(reversed(range(len(counts))))
    if may_pad and longest > 1:
        tokens, decode_count, longest = 48, 0, 48
        counts, lengths, table_rows = ([*values, 0, 0] for values in (counts, lengths, table_rows))
    unread = samples.integers(*[0] * tokens)
    return Step(
        token_ids=unread,
        slots=unread,
        row_starts=samples.integers(0, *accumulate(counts)),
        cache_lengths=samples.integers(*lengths),
        table_rows=samples.integers(*table_rows),
        slot_table=table,
        output_rows=unread[:1],
        decode_count=decode_count,
        longest_query=longest,
    )
