"""Every op in plain PyTorch: the oracle for the other implementations, on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.sources.stored import GROUP_FORMATS
from tgi_backends.ops import reference_sampling
from tgi_backends.ops.interface import (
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
from tgi_backends.ops.reference_routing import route
from tgi_backends.ops.widening import widen
from tgi_backends.specs.model import Activation, ClampedSwiglu

_QUERIES_PER_BLOCK = 256
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class Matrix(Protocol):
    @property
    def activation(self) -> Activation | None: ...

    def __len__(self) -> int: ...

    def rows(self, indices: Tensor) -> Tensor: ...

    def multiply(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None

    def __len__(self) -> int:
        return len(self.weight)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight[indices]

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Expert:
    gate_up: Matrix
    down: Matrix
    clamp: ClampedSwiglu | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.clamp:
            return self.down.multiply(_gated(x, self.gate_up))
        (gate, up), (alpha, limit) = self.gate_up.multiply(x).chunk(2, dim=-1), self.clamp
        gate = gate.clamp(max=limit)
        return self.down.multiply(gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1))


def dequantise(raw: Tensor, block_format: str) -> Tensor:
    """Turn rows of blocks into float32."""
    if block_format in GROUP_FORMATS:
        return widen(raw, block_format)
    import gguf

    return torch.from_numpy(gguf.dequantize(raw.cpu().numpy(), gguf.GGMLQuantizationType[block_format]))


def as_floats(weight: WeightRows) -> WeightRows:
    """The same weight, read as floats with its columns in their own order."""

    def read(start: int, stop: int) -> Tensor:
        held = weight.read(start, stop)
        held = dequantise(held, weight.block_format) if weight.block_format else held
        return held if weight.order is None else held[:, weight.order.argsort()[-weight.columns :]]

    return WeightRows(weight.rows, weight.columns, read)


def stack_dense(parts: Sequence[WeightRows], dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = torch.empty(sum(part.rows for part in parts), parts[0].columns, dtype=dtype, device=device)
    for part, target in zip(parts, weight.split([part.rows for part in parts]), strict=True):
        for start, piece in as_floats(part).pieces():
            target[start : start + len(piece)] = piece
    return weight


def rms_norm(x: Tensor, weight: Tensor, eps: float, centred: bool = False) -> Tensor:
    x = x.float() - x.float().mean(-1, keepdim=True) if centred else x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, rotation: Tensor, interleaved: bool = False) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    rotated, rest = x.tensor_split([rotation.shape[1]], dim=-1)
    first, second = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], dim=-1)


def write_cache(cache: KvCache, slots: Tensor, vectors: Tensor) -> None:
    if cache.scales is not None:
        scales = torch.cat([part.abs().amax(-1) for part in _scaled_parts(cache, vectors)], 1).clamp_min(1e-20) / 127
        if cache.data.dtype == torch.int16:  # as in csrc/kernels/shorts.h
            scales = torch.maximum(scales * 127 / 32767, vectors.norm(dim=-1) / 46300)
        cache.scales[slots] = scales
        vectors = (vectors / _spread(cache, scales)).round()
    elif cache.data.element_size() == 1:
        largest = torch.finfo(cache.data.dtype).max
        vectors = vectors.clamp(-largest, largest)
    # As bytes, since indexing is not implemented for 8-bit floats on every device.
    cache.data.view(torch.uint8)[slots] = vectors.to(cache.data.dtype).contiguous().view(torch.uint8)


def read_cache(cache: KvCache, slots: Tensor) -> Tensor:
    vectors = cache.data.view(torch.uint8)[slots].contiguous().view(cache.data.dtype).float()
    return vectors if cache.scales is None else vectors * _spread(cache, cache.scales[slots])


def _scaled_parts(cache: KvCache, vectors: Tensor) -> Sequence[Tensor]:
    return vectors.tensor_split([-cache.rotary], dim=-1) if cache.rotary else [vectors]


def _spread(cache: KvCache, scales: Tensor) -> Tensor:
    """Some tokens' scales, in a shape that multiplies their vectors."""
    if not cache.rotary:
        return scales[..., None]
    size = cache.data.shape[-1]
    return scales[:, None, (torch.arange(size, device=scales.device) >= size - cache.rotary).long()]


def _split_latent(qkv: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of the queries, the latent, the rotary key and the rotary queries, each `[tokens, heads, channels]`."""
    plain, rotary = (
        part.unflatten(1, (heads.query + 1, -1)) for part in qkv.tensor_split([(heads.query + 1) * heads.size], 1)
    )
    return plain[:, :-1], plain[:, -1:], rotary[:, :1], rotary[:, 1:]


class ReferenceOps(Ops[Matrix, list[Expert]]):
    """Unlike the fast implementations, this one reads lengths back to the host and widens quantised weights."""

    name = "reference"

    def pack(
        self, parts: Sequence[WeightRows], bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        bias = None if bias is None else bias.to(self.dtype)
        return DenseMatrix(stack_dense(parts, self.dtype, self.device), bias, activation)

    def pack_gated(
        self, gate: WeightRows, up: WeightRows, bias: Tensor | None = None, activation: Activation = "silu"
    ) -> Matrix:
        return self.pack([gate, up], bias, activation)

    def pack_experts(
        self,
        gates: Sequence[WeightRows],
        ups: Sequence[WeightRows],
        downs: Sequence[WeightRows],
        biases: ExpertBiases | None = None,
        clamp: ClampedSwiglu | None = None,
    ) -> list[Expert]:
        inner = torch.cat([biases.gate, biases.up], dim=1) if biases else [None] * len(gates)
        outer = biases.down if biases else [None] * len(gates)
        return [
            Expert(self.pack_gated(gate, up, inner[index]), self.pack([down], outer[index]), clamp)
            for index, (gate, up, down) in enumerate(zip(gates, ups, downs, strict=True))
        ]

    def pack_low_rank(self, updates: Sequence[LowRank]) -> list[LowRank]:
        return [replace(one, down=one.down.to(self.device), up=one.up.to(self.device)) for one in updates]

    def embed(self, token_ids: Tensor, matrix: Matrix, first_id: int, out: Tensor) -> None:
        rows = token_ids - first_id
        held = rows.clamp(0, len(matrix) - 1)
        out.copy_(torch.where((rows == held)[:, None], matrix.rows(held), 0))

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x[rows])

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        if delta is not None:
            residual += delta
        x = rms_norm(residual, norm.weight, norm.eps, norm.centred)
        out.copy_(x if norm.bias is None else x + norm.bias)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None, clip: float | None = None) -> None:
        scaled = _capped(x.float() * factor, soft_cap)
        x.copy_(scaled.clamp(-clip, clip) if clip else scaled)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        result = matrix.multiply(x)
        out.copy_(ACTIVATIONS[matrix.activation](result) if matrix.activation else result)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(_gated(x, matrix))

    def add_low_rank(self, x: Tensor, adapters: Tensor, updates: list[LowRank], out: Tensor) -> None:
        for update in updates:
            change = torch.where((adapters == update.adapter)[:, None], x.float() @ update.down.T @ update.up.T, 0)
            out[:, update.first_output : update.first_output + len(update.up)] += change

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        activated = ACTIVATIONS[activation](x[:, : out.shape[1]])
        out.copy_(activated if x.shape == out.shape else activated * x[:, out.shape[1] :])

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: list[Expert], routing: Routing, out: Tensor
    ) -> None:
        weights, picked = route(router_logits, routing)
        total = torch.zeros_like(out, dtype=torch.float32)
        for index, expert in enumerate(experts):
            tokens, places = torch.where(picked == index)
            if len(tokens):
                weight, own = weights[tokens, places, None], x[tokens]
                total[tokens] += (
                    expert.forward((own * weight).to(x.dtype))
                    if routing.scales_inputs
                    else expert.forward(own) * weight
                )
        out.copy_(total)

    def add_gated(self, x: Tensor, gate_logits: Tensor | None, out: Tensor) -> None:
        out += x if gate_logits is None else gate_logits.sigmoid() * x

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
        if heads.rotary:
            assert rotation is not None
            _, latent, key, queries = _split_latent(qkv, heads)
            queries.copy_(rotate(queries.float(), rotation, interleaved))
            write_cache(cache, slots, torch.cat([latent.float(), rotate(key.float(), rotation, interleaved)], dim=-1))
            return
        by_head = qkv.unflatten(1, (-1, heads.size))
        queries, keys, values = by_head.float().split([heads.query, heads.kv, heads.kv], dim=1)
        if norm is not None:
            queries = rms_norm(queries, norm.query_weight, norm.eps, norm.centred)
            keys = rms_norm(keys, norm.key_weight, norm.eps, norm.centred)
        if rotation is not None:
            queries, keys = rotate(queries, rotation, interleaved), rotate(keys, rotation, interleaved)
        by_head[:, : heads.query] = queries
        write_cache(cache, slots, torch.cat([keys, values], dim=1))

    def attend(self, qkv: Tensor, step: Step, cache: KvCache, heads: Heads, scores: Scores, out: Tensor) -> None:
        if heads.rotary:
            absorbed, _, _, rotary = _split_latent(qkv, heads)
            queries = torch.cat([absorbed, rotary], dim=-1).float() * scores.scale
        else:
            queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.query].float() * scores.scale
        kv_head = (torch.arange(heads.query, device=self.device) + heads.offset) // heads.group
        starts = step.row_starts.tolist()
        for start, stop, length, table_row in zip(
            starts, starts[1:], step.cache_lengths.tolist(), step.table_rows.tolist(), strict=False
        ):
            if start == stop:  # padding
                continue
            indices, earliest = torch.arange(length, device=self.device), length - (stop - start)
            seen = earliest - (earliest % scores.chunk if scores.chunk else (scores.window or length) - 1)
            end = length
            if scores.visible is not None:
                seen, end = max(seen, int(scores.visible[start:stop, 0].min())), int(scores.visible[start:stop].max())
            if end <= max(seen, 0):
                out[start:stop] = 0
                continue
            # Slots that no query sees may hold a NaN, which a weight of zero would not hide, so a seen one stands in.
            vectors = read_cache(cache, step.slot_table[table_row, indices.clamp(seen, end - 1)])
            if heads.rotary:  # the one KV head is broadcast
                keys, values = vectors, vectors[..., : heads.size]
            else:
                keys, values = vectors[:, kv_head], vectors[:, heads.kv + kv_head]
            for first in range(start, stop, _QUERIES_PER_BLOCK):
                rows = slice(first, min(first + _QUERIES_PER_BLOCK, stop))
                positions = indices[length - stop + rows.start : length - stop + rows.stop, None]
                logits = torch.einsum("qhd,khd->hqk", queries[rows], keys)
                weights = _attention_weights(logits, positions, scores, rows)
                out[rows] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    def sample(self, logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
        reference_sampling.sample(logits, params, token_ids, logprobs)


def _attention_weights(logits: Tensor, positions: Tensor, scores: Scores, rows: slice) -> Tensor:
    """From scaled `[heads, queries, keys]` products, a column of the queries' positions, and their rows."""
    distance = positions - torch.arange(logits.shape[-1], device=logits.device)
    if scores.temperature:
        logits = logits * (1 + scores.temperature.rate * ((positions + 1) // scores.temperature.period).log1p())
    logits = _capped(logits, scores.soft_cap)
    if scores.slopes is not None:
        logits -= scores.slopes[:, None, None] * distance
    if scores.relative_bias is not None:
        reach = scores.relative_bias.shape[1] // 2
        logits += scores.relative_bias[:, reach - distance.clamp(-reach, reach)]
    seen = positions % scores.chunk + 1 if scores.chunk else scores.window or logits.shape[-1]
    if scores.visible is not None:
        key, (first, end) = positions - distance, scores.visible[rows].split(1, dim=1)
        hidden = (key < first) | (key >= end) | (distance >= seen)
        return logits.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0)
    logits.masked_fill_((distance < 0) | (distance >= seen), -torch.inf)
    if scores.sinks is None:
        return logits.softmax(-1)
    return (logits - logits.logsumexp(-1, keepdim=True).logaddexp(scores.sinks[:, None, None])).exp()


def _gated(x: Tensor, matrix: Matrix) -> Tensor:
    gate, up = matrix.multiply(x).chunk(2, dim=-1)
    return ACTIVATIONS[matrix.activation or "silu"](gate) * up


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x
