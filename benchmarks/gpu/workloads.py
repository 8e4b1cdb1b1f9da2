"""Each op at a model's shapes. The same list is compiled without a GPU, and checked and timed on one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.shapes import LATENT_HEADS, Shape
from benchmarks.gpu.synthetic import (
    BLOCK_FORMATS,
    dequantised,
    padded,
    random_updates,
    random_weight,
    scattered_step,
    shuffled,
)
from tgi_backends.ops.interface import (
    KV_DTYPES,
    ExpertBiases,
    HeadNorm,
    Heads,
    Norm,
    Ops,
    Routing,
    SamplingTensors,
    Scores,
    Step,
    WeightRows,
)
from tgi_backends.ops.reference import ReferenceOps, write_cache
from tgi_backends.specs.model import Activation, ClampedSwiglu, Temperature

# These two stand where a block format may.
_ACT_ORDER = "act-order"
_FP8_BY_ROW = "FP8 by row"
_AT_LOAD = ("Q4_K", "Q8_0", "FP8_G128")
_TWO_EXPERTS = Routing(2, normalise=True)


@dataclass(frozen=True)
class Work:
    run: Callable[[], None]
    out: Tensor
    in_torch: Callable[[], object] | None = None  # PyTorch's own fused kernel, where it has one


@dataclass(frozen=True)
class Sizes:
    """Tokens in a step of one request, a small batch, a full batch and a prompt; and the cache length of decoding."""

    rows: tuple[int, int, int, int] = (1, 16, 256, 4096)
    context: int = 256
    experts: int = 16


TOY_SIZES = Sizes(rows=(1, 2, 3, 8), context=5, experts=2)


class Workloads:
    """After the same `torch.manual_seed`, each builder makes the same inputs whatever the ops."""

    def __init__(self, ops: Ops[Any, Any], shape: Shape, sizes: Sizes) -> None:
        self._ops, self._shape, self._sizes = ops, shape, sizes

    def all(self) -> dict[str, Callable[[], Work]]:
        # The other options are tried at one shape only, and Baichuan's MLP is no whole number of K-quant blocks.
        others = [*self._of_other_models(), *self._of_other_attention(), *self._other_experts(), *self._quantised()]
        return dict([*self._of_the_model(), *([] if self._shape.alibi else others)])

    def _of_the_model(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        """What a step of the 16-bit model runs."""
        shape = self._shape
        context, (one, few, batch, prompt) = self._sizes.context, self._sizes.rows
        yield f"embed, {batch} rows", partial(self._embed, batch)
        yield f"take_rows, {batch} rows", partial(self._take_rows, batch)
        for rows in (one, prompt):
            yield f"add_norm, {rows} rows", partial(self._add_norm, rows)
            yield f"rope_store, {rows} rows", partial(self._rope_store, rows)
        for rows in (one, batch):
            yield f"qkv, {rows} rows", partial(self._linear, rows, shape.qkv_width, shape.hidden)
            yield f"gate and up, {rows} rows", partial(self._gated_linear, rows)
            yield f"down, {rows} rows", partial(self._linear, rows, shape.hidden, shape.intermediate)
            yield f"head, {rows} rows", partial(self._linear, rows, shape.vocabulary, shape.hidden, None, torch.float32)
            yield f"decode attention, {rows} rows", partial(self._attend, rows, 1, context)
            yield f"argmax, {rows} rows", partial(self._sample, rows, 0.0)
            yield f"top-k and top-p, {rows} rows", partial(self._sample, rows, 0.8)
        yield f"decode attention, {one} rows over {prompt}", partial(self._attend, one, 1, prompt)
        yield f"prompt attention, {prompt} rows", partial(self._attend, 1, prompt, prompt)
        for rows in (4, 4 * few):  # a draft, and the end of a prompt whose start was cached
            yield f"prompt attention, {rows} rows over {2 * prompt}", partial(self._attend_padded, [(rows, 2 * prompt)])
        for rows in (2 * few, prompt // 4):
            mixed = [*[(1, context)] * few, (3, context), (rows, rows), (1, context), (rows, prompt)]
            yield f"mixed attention, padded, prompts of {rows}", partial(self._attend_padded, mixed)

    def _of_other_models(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        """The other options of each kernel, at this model's sizes."""
        shape, context = self._shape, self._sizes.context
        _, few, batch, prompt = self._sizes.rows
        yield f"gate and up, {few} rows", partial(self._gated_linear, few)
        for rows in (few, 2 * few, 4 * few):
            yield f"down, {rows} rows", partial(self._linear, rows, shape.hidden, shape.intermediate)
        yield f"rope_store with head norms, {batch} rows", partial(self._rope_store, batch, normed=True)
        windowed = partial(self._attend, 1, prompt, prompt, window=prompt // 4, soft_cap=5)
        yield f"windowed attention with a soft cap, {prompt} rows", windowed
        yield f"LayerNorm, {batch} rows", partial(self._layer_norm, batch)
        yield f"soft cap of logits, {few} rows", partial(self._cap_logits, few)
        up = partial(self._linear, outputs=shape.intermediate, width=shape.hidden)
        yield f"gelu up, {few} rows", partial(up, few, activation="gelu")
        yield f"gelu_tanh gate and up, {few} rows", partial(self._gated_linear, few, activation="gelu_tanh")
        yield f"relu, {batch} rows", partial(self._activate, batch, "relu")
        for kv in KV_DTYPES:
            yield f"{kv} rope_store, {batch} rows", partial(self._rope_store, batch, kv)
            yield f"{kv} decode attention, {batch} rows", partial(self._attend, batch, 1, context, kv)
            yield f"{kv} prompt attention, {prompt} rows", partial(self._attend, 1, prompt, prompt, kv)
        wide = Workloads(self._ops, replace(shape, query_heads=shape.hidden // 256, kv_heads=1), self._sizes)
        yield f"decode attention with heads of 256, {few} rows", partial(wide._attend, few, 1, context)
        yield f"prompt attention with heads of 256, {prompt} rows", partial(wide._attend, 1, prompt, prompt)
        for name, heads in LATENT_HEADS.items():
            yield from self._of_latents(name, heads)
        yield f"Q6_K embed, {batch} rows", partial(self._embed, batch, "Q6_K")
        yield f"act-order down, {few} rows", partial(self._linear, few, shape.hidden, shape.intermediate, _ACT_ORDER)
        yield f"act-order embed, {batch} rows", partial(self._embed, batch, _ACT_ORDER)
        yield f"act-order experts, {few} rows", partial(self._mix_experts, few, _ACT_ORDER)
        for rows in (few, batch):
            yield f"experts, {rows} rows", partial(self._mix_experts, rows)
        yield f"add_gated, {batch} rows", partial(self._add_gated, batch)
        yield f"LoRA of qkv, {batch} rows", partial(self._add_low_rank, batch)

    def _of_other_attention(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        """The attention layers of other families, and the row kernels around them."""
        shape, (_, few, batch, prompt) = self._shape, self._sizes.rows
        mixed = [*[(1, self._sizes.context)] * few, (prompt // 4, prompt)]
        options: dict[str, Any] = {"chunk": prompt // 4, "temperature": Temperature(prompt // 4, 0.1), "sinks": True}
        yield "chunked attention with sinks and a temperature", partial(self._attend_padded, mixed, **options)
        ranged = partial(self._attend_padded, mixed, ranged=True)
        yield "attention with visible ranges, in a window", partial(ranged, window=prompt // 4)
        yield "attention with visible ranges, across to a memory", ranged
        t5 = Workloads(self._ops, replace(shape, hidden=16 * 64, query_heads=16, kv_heads=16), self._sizes)
        yield (
            "attention with visible ranges and a relative bias",
            partial(t5._attend_padded, mixed, ranged=True, reach=128),
        )
        one_kv = Workloads(self._ops, replace(shape, hidden=48 * 80, query_heads=48, kv_heads=1), self._sizes)
        yield "multi-query attention with 48 heads of 80", partial(one_kv._attend_padded, mixed)
        yield f"rope_store of a quarter of each head, {batch} rows", partial(self._rope_store, batch, fraction=4)
        own_norms = partial(self._rope_store, batch, normed=True, per_head=True, interleaved=True)
        yield f"interleaved rope_store with LayerNorms, {batch} rows", own_norms
        wide = Workloads(self._ops, replace(shape, hidden=18432), self._sizes)
        yield f"LayerNorm of 18432 columns, {batch} rows", partial(wide._layer_norm, batch)
        yield f"clip of qkv, {batch} rows", partial(self._clip, batch)
        yield f"add without a gate, {batch} rows", partial(self._add, batch)

    def _other_experts(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        _, few, batch, _ = self._sizes.rows
        yield f"FP8 experts with grouped routing, {few} rows", partial(self._mix_grouped_experts, few, "FP8_G128")
        mix = partial(self._mix_experts, few)
        yield f"sparsemixer routing, {few} rows", partial(mix, routing=Routing(2, "sparsemixer", jitter=0.01))
        yield f"routing that scales inputs, {few} rows", partial(mix, routing=Routing(1, "sigmoid", scales_inputs=True))
        width = self._shape.hidden * 45 // 2048 * 32  # 4096 becomes gpt-oss's 2880, which no wide tile divides
        clamped = partial(self._mix_experts, sizes=(self._sizes.experts, width, width), clamp=ClampedSwiglu(1.702, 2))
        yield f"clamped experts, {batch} rows", partial(clamped, batch)
        for name in ("MXFP4_G32", _ACT_ORDER):
            yield f"{name} clamped experts, {few} rows", partial(clamped, few, name)

    def _of_latents(self, name: str, heads: Heads) -> Iterator[tuple[str, Callable[[], Work]]]:
        _, few, batch, _ = self._sizes.rows
        mixed = [*[(1, self._sizes.context)] * few, (batch, 2 * batch)]
        for kv in (None, "int8") if heads.query > 16 else ("fp8_e4m3fn",):
            label = f"{name} {kv or 'plain'} latent"
            yield f"{label} rope_store, {few} rows", partial(self._store_latents, few, heads, kv)
            yield f"{label} attention, {few + batch} rows", partial(self._attend_to_latents, mixed, heads, kv)

    def _quantised(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        """Each format at few tokens and at many, and those that `--quantize` gives at every size of tile."""
        one, few, batch, prompt = self._sizes.rows
        down = partial(self._linear, outputs=self._shape.hidden, width=self._shape.intermediate)
        # The other group sizes of our own formats differ only in a constant, as FP4 and IQ4 do from NF4.
        for name in (*BLOCK_FORMATS, "INT4_G128", "INT8_G128", "NF4_G64", "MXFP4_G32", "FP8_G128", _FP8_BY_ROW):
            for rows in (one, few, 2 * few, batch, prompt) if name in _AT_LOAD else (one, batch):
                yield f"{name} down, {rows} rows", partial(down, rows, block_format=name)
        for name in _AT_LOAD:
            for rows in (one, batch):
                yield f"{name} gate and up, {rows} rows", partial(self._gated_linear, rows, name)
        yield f"Q4_K gate and up, {prompt} rows", partial(self._gated_linear, prompt, "Q4_K")

    def _embed(self, rows: int, block_format: str | None = None) -> Work:
        ops, shape = self._ops, self._shape
        matrix, out = ops.pack([self._weight(rows, shape.hidden, block_format)]), self._random(rows, shape.hidden)
        ids = torch.randperm(rows, dtype=torch.int32).to(ops.device)
        return Work(lambda: ops.embed(ids, matrix, 0, out), out)

    def _take_rows(self, rows: int) -> Work:
        x, out = self._random(2, rows, self._shape.hidden)
        sources = torch.randperm(rows, dtype=torch.int32).to(x.device)
        return Work(lambda: self._ops.take_rows(x, sources, out), out)

    def _add_norm(self, rows: int) -> Work:
        residual, delta, out = self._random(3, rows, self._shape.hidden)
        weight = self._random(self._shape.hidden)
        norm = Norm(weight.float(), 1e-5)
        return Work(
            lambda: self._ops.add_norm(residual, delta, norm, out),
            out,
            lambda: functional.rms_norm(residual.add_(delta), weight.shape, weight, 1e-5),
        )

    def _layer_norm(self, rows: int) -> Work:
        residual, delta, out = self._random(3, rows, self._shape.hidden)
        weight, bias = self._random(2, self._shape.hidden).float()
        return Work(partial(self._ops.add_norm, residual, delta, Norm(weight, 1e-5, bias, centred=True), out), out)

    def _cap_logits(self, rows: int) -> Work:
        logits = 30 * self._random(rows, self._shape.vocabulary).float()
        return Work(lambda: self._ops.scale(logits, 1, 30), logits)

    def _clip(self, rows: int) -> Work:
        qkv = self._random(rows, self._shape.qkv_width)
        return Work(lambda: self._ops.scale(qkv, 1, clip=1), qkv)

    def _add(self, rows: int) -> Work:
        x, out = self._random(2, rows, self._shape.hidden)
        return Work(lambda: self._ops.add(x, out), out)

    def _activate(self, rows: int, activation: Activation) -> Work:
        x, out = self._random(2, rows, self._shape.intermediate)
        return Work(lambda: self._ops.activate(x, activation, out), out)

    def _add_low_rank(self, rows: int) -> Work:
        ops, shape = self._ops, self._shape
        x, out = self._random(rows, shape.hidden), self._random(rows, shape.qkv_width)
        updates = ops.pack_low_rank(random_updates(shape.hidden, shape.qkv_width))
        adapters = torch.arange(1, rows + 1, dtype=torch.int32, device=ops.device) % 5
        return Work(lambda: ops.add_low_rank(x, adapters, updates, out), out)

    def _add_gated(self, rows: int) -> Work:
        (x, out), gate_logits = self._random(2, rows, self._shape.hidden), self._random(rows, 1).float()
        return Work(lambda: self._ops.add_gated(x, gate_logits, out), out)

    def _linear(
        self,
        rows: int,
        outputs: int,
        width: int,
        block_format: str | None = None,
        dtype: torch.dtype | None = None,
        activation: Activation | None = None,
    ) -> Work:
        matrix = self._ops.pack([self._weight(outputs, width, block_format)], None, activation)
        x = self._random(rows, width)
        out = x.new_empty(rows, outputs, dtype=dtype)
        work = Work(lambda: self._ops.linear(x, matrix, out), out)
        # The reference ends with a copy, which PyTorch's own matmul does not need.
        has_peer = isinstance(self._ops, ReferenceOps) and not activation
        return replace(work, in_torch=lambda: functional.linear(x, matrix.weight)) if has_peer else work

    def _gated_linear(self, rows: int, block_format: str | None = None, activation: Activation = "silu") -> Work:
        shape = self._shape
        gate, up = (self._weight(shape.intermediate, shape.hidden, block_format) for _ in range(2))
        matrix = self._ops.pack_gated(gate, up, None, activation)
        x, out = self._random(rows, shape.hidden), self._random(rows, shape.intermediate)
        return Work(lambda: self._ops.gated_linear(x, matrix, out), out)

    def _mix_experts(
        self,
        rows: int,
        block_format: str | None = None,
        routing: Routing = _TWO_EXPERTS,
        sizes: tuple[int, int, int] | None = None,
        clamp: ClampedSwiglu | None = None,
    ) -> Work:
        """`sizes` are the number of experts, and their outer and inner widths. Those with a `clamp` have biases."""
        count, hidden, inner = sizes or (self._sizes.experts, self._shape.hidden, self._shape.intermediate // 4)
        shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
        gates, ups, downs = ([self._weight(*shape, block_format) for _ in range(count)] for shape in shapes)
        biases = clamp and ExpertBiases(*(self._random(count, outputs).float() for outputs, _ in shapes))
        experts = self._ops.pack_experts(gates, ups, downs, biases, clamp)
        (x, out), logits = self._random(2, rows, hidden), torch.randn(rows, count, device=self._ops.device)
        return Work(lambda: self._ops.mix_experts(x, logits, experts, routing, out), out)

    def _mix_grouped_experts(self, rows: int, block_format: str | None) -> Work:
        """DeepSeek V3's, as narrow as on one of 16 ranks."""
        count = 16 * self._sizes.experts
        correction = self._random(count).float() / 4
        routing = Routing(8, "sigmoid", correction, groups=8, groups_kept=4, normalise=True, scale=2.5)
        return self._mix_experts(rows, block_format, routing, (count, self._shape.hidden, 128))

    def _rope_store(
        self,
        rows: int,
        kv_format: str | None = None,
        normed: bool = False,
        per_head: bool = False,
        fraction: int = 1,
        interleaved: bool = False,
    ) -> Work:
        """One in `fraction` channels is rotated."""
        ops, heads = self._ops, self._shape.heads
        qkv, cache = self._random(rows, self._shape.qkv_width), ops.allocate_cache(rows, heads, kv_format)
        angles = self._random(rows, heads.size // (2 * fraction)).float()
        rotation = None if self._shape.alibi else torch.cat([angles.cos(), angles.sin()], dim=1)
        query, key = (self._random(count, heads.size).float() for count in (heads.query, heads.kv))
        norm = HeadNorm(query, key, 1e-6, centred=True) if per_head else HeadNorm(query[0], key[0], 1e-6)
        slots = torch.randperm(rows, dtype=torch.int32).to(ops.device)
        return Work(
            lambda: ops.rope_store(qkv, rotation, slots, cache, heads, norm if normed else None, interleaved), qkv
        )

    def _attend(self, sequences: int, rows: int, length: int, kv_format: str | None = None, **options: Any) -> Work:
        """`options` are fields of `Scores`."""
        step = scattered_step([(rows, length)] * sequences, self._ops.device)
        work, qkv, entries = self._attention(step, sequences * length, kv_format, **options)
        # PyTorch gets the easier job: each sequence's 16-bit cache in one piece, with no ALiBi, window or cap.
        size = self._shape.heads.size
        queries = qkv[:, : self._shape.hidden].view(sequences, rows, -1, size).transpose(1, 2)
        keys, values = entries.view(sequences, length, -1, size).transpose(1, 2).chunk(2, dim=1)
        attend = partial(functional.scaled_dot_product_attention, is_causal=rows > 1, enable_gqa=True)
        return replace(work, in_torch=partial(attend, queries, keys, values))

    def _attend_padded(
        self, sequences: Sequence[tuple[int, int]], ranged: bool = False, reach: int = 0, **options: Any
    ) -> Work:
        """Each sequence has so many new tokens, and such a cache length. If `ranged`, they see its last two thirds."""
        if ranged:
            ranges = [(length // 3, length) for count, length in sequences for _ in range(count)]
            options["visible"] = torch.tensor(ranges + [(0, 0)] * 5, dtype=torch.int32, device=self._ops.device)
        if reach:
            options["relative_bias"] = self._random(self._shape.query_heads, 2 * reach + 1).float()
        rows, lengths = zip(*sequences, strict=True)
        step = padded(scattered_step(sequences, self._ops.device), rows=sum(rows) + 5, sequences=len(rows) + 5)
        work = self._attention(step, sum(lengths), None, **options)[0]
        return replace(work, out=work.out[: sum(rows)])

    def _attention(
        self, step: Step, slots: int, kv: str | None, sinks: bool = False, **options: Any
    ) -> tuple[Work, Tensor, Tensor]:
        """Also gives the queries, and the keys and values before they were rounded."""
        ops, shape, heads = self._ops, self._shape, self._shape.heads
        cache = ops.allocate_cache(slots, heads, kv)
        entries = self._random(*cache.data.shape)
        write_cache(cache, torch.arange(slots, device=ops.device), entries.float())
        qkv, out = (self._random(len(step.token_ids), width) for width in (shape.qkv_width, shape.hidden))
        slopes = 0.5 ** torch.linspace(0.25, 8, heads.query, device=ops.device) if shape.alibi else None
        sink_scores = torch.linspace(0, 8, heads.query, device=ops.device) if sinks else None
        scores = Scores(heads.size**-0.5, slopes=slopes, sinks=sink_scores, **options)
        return Work(lambda: ops.attend(qkv, step, cache, heads, scores, out), out), qkv, entries

    def _store_latents(self, rows: int, heads: Heads, kv_format: str | None) -> Work:
        ops, angles = self._ops, self._random(rows, heads.rotary // 2).float()
        qkv, cache = self._random(rows, heads.qkv_width), ops.allocate_cache(rows, heads, kv_format)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        slots = torch.randperm(rows, dtype=torch.int32).to(ops.device)
        return Work(lambda: ops.rope_store(qkv, rotation, slots, cache, heads, None, True), qkv)

    def _attend_to_latents(self, sequences: Sequence[tuple[int, int]], heads: Heads, kv_format: str | None) -> Work:
        ops, slots = self._ops, sum(length for _, length in sequences)
        step, cache = scattered_step(sequences, ops.device), ops.allocate_cache(slots, heads, kv_format)
        write_cache(cache, torch.arange(slots, device=ops.device), self._random(*cache.data.shape).float())
        qkv, out = (self._random(len(step.slots), width) for width in (heads.qkv_width, heads.query * heads.size))
        return Work(lambda: ops.attend(qkv, step, cache, heads, Scores(heads.size**-0.5), out), out)

    def _sample(self, rows: int, temperature: float) -> Work:
        ops, device = self._ops, self._ops.device
        logits = 3 * torch.randn(rows, self._shape.vocabulary, device=device)
        settings = torch.tensor([[temperature, 50, 0.9, 1, 0]] * rows, device=device)
        params = SamplingTensors(
            settings, torch.randint(2**31, (rows, 2), dtype=torch.int32).to(device), temperature > 0
        )
        scores, ids, logprobs = (
            logits.clone(),
            torch.empty_like(settings[:, 0], dtype=torch.int32),
            logits.new_empty(rows),
        )
        # Sampling overwrites its logits, so each run starts from a fresh copy.
        return Work(lambda: ops.sample(scores.copy_(logits), params, ids, logprobs), logprobs)

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self._ops.dtype, device=self._ops.device)

    def _weight(self, rows: int, columns: int, block_format: str | None = None) -> WeightRows:
        if block_format == _ACT_ORDER:
            weight = shuffled(random_weight(rows, columns, "INT4_G32", self._ops.device), columns)
        elif block_format == _FP8_BY_ROW:
            weight = random_weight(rows, columns, "FP8_G128", self._ops.device)
            scales = weight.read(0, rows).view(rows, columns // 128, -1)[..., :4]
            scales.copy_(scales[:, :1].clone())
        else:
            weight = random_weight(rows, columns, block_format, self._ops.device)
        return dequantised(weight) if isinstance(self._ops, ReferenceOps) else weight
