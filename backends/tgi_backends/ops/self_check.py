"""A quick comparison of a kernel set with the reference, since no one machine can test every processor or card."""

from typing import Any

import torch
from torch import Tensor

from tgi_backends.ops.interface import Choice, Heads, Ops, Step, WeightRows
from tgi_backends.ops.reference import ReferenceOps

# Wide enough for 16-bit and 8-bit rounding. A wrong kernel misses by about 1.
_TOLERANCE = 0.05
_HEADS = Heads(query=4, kv=2, size=64, group=2)
_HIDDEN = _HEADS.query * _HEADS.size
_ROWS = 19
_SLOTS = 48


class SelfCheckError(RuntimeError):
    pass


def check_ops(ops: Ops[Any, Any], kv_format: str | None = None) -> None:
    """Raise `SelfCheckError`, naming the first op whose result is not the reference's."""
    expected = _Exercise(ReferenceOps(torch.device("cpu"), torch.float32), kv_format).results()
    for name, result in _Exercise(ops, kv_format).results().items():
        error = float((result - expected[name]).norm() / expected[name].norm())
        if not error < _TOLERANCE:
            raise SelfCheckError(f"`{name}` differs from the reference by {error:.0%}")


class _Exercise:
    """Runs the ops of a dense decoder, each on inputs of its own that are the same for every implementation."""

    def __init__(self, ops: Ops[Any, Any], kv_format: str | None) -> None:
        self._ops = ops
        self._kv_format = kv_format
        self._generator = torch.Generator().manual_seed(0)

    def results(self) -> dict[str, Tensor]:
        results = self._products() | self._norm() | self._attention() | self._choice()
        return {name: result.to("cpu", torch.float32) for name, result in results.items()}

    def _products(self) -> dict[str, Tensor]:
        ops, x = self._ops, self._activations(_ROWS, _HIDDEN)
        matrix, gated = ops.pack([self._weight()]), ops.pack_gated(self._weight(), self._weight())
        ids = self._integers(*range(_ROWS))
        embedded, one, many, mixed = (torch.zeros_like(x) for _ in range(4))

        def forward() -> None:
            ops.embed(ids, matrix, 0, embedded)
            ops.linear(x[:1], matrix, one[:1])
            ops.linear(x, matrix, many)
            ops.gated_linear(x, gated, mixed)

        ops.run(forward)
        return {"embed": embedded, "linear of one row": one, "linear": many, "gated_linear": mixed}

    def _norm(self) -> dict[str, Tensor]:
        ops = self._ops
        residual, delta, out = (self._activations(_ROWS, _HIDDEN) for _ in range(3))
        weight = self._random(_HIDDEN).to(ops.device)
        ops.run(lambda: ops.add_norm(residual, delta, weight, 1e-5, out))
        return {"add_norm": out}

    def _attention(self) -> dict[str, Tensor]:
        """A prompt, then a step in which its sequence decodes beside a new prompt."""
        ops = self._ops
        cache = ops.allocate_cache(_SLOTS, _HEADS, self._kv_format)
        table = torch.randperm(_SLOTS, generator=self._generator).view(2, -1).to(ops.device, torch.int32)
        qkv = self._activations(2 * _ROWS, (_HEADS.query + 2 * _HEADS.kv) * _HEADS.size)
        angles = self._random(2 * _ROWS, _HEADS.size // 2)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1).to(ops.device)
        slots = torch.cat([table[0, : _ROWS + 1], table[1, : _ROWS - 1]])
        step = Step(
            token_ids=slots[_ROWS:],
            slots=slots[_ROWS:],
            row_starts=self._integers(0, 1, _ROWS),
            cache_lengths=self._integers(_ROWS + 1, _ROWS - 1),
            table_rows=self._integers(0, 1),
            slot_table=table,
            output_rows=self._integers(0),
            decode_count=1,
            longest_query=_ROWS - 1,
        )
        out = self._activations(_ROWS, _HIDDEN)

        def forward() -> None:
            ops.rope_store(qkv, rotation, slots, cache, _HEADS, None)
            ops.attend(qkv[_ROWS:], step, cache, _HEADS, None, None, out)

        ops.run(forward)
        return {"rope_store": qkv, "attend of one row": out[:1], "attend": out[1:]}

    def _choice(self) -> dict[str, Tensor]:
        ops = self._ops
        logits = (3 * self._random(2, 1000)).to(ops.device)
        settings = torch.tensor([[0, 0, 1, 1, 0], [1.5, 40, 0.9, 1, 0]], device=ops.device)
        choice = Choice(settings, self._integers(1, 2, 3, 4).view(2, 2), any_sampled=True)
        token_ids, logprobs = self._integers(0, 0), torch.zeros(2, device=ops.device)
        ops.run(lambda: ops.choose(logits, choice, token_ids, logprobs))
        return {"choose": token_ids, "logprobs of choose": logprobs}

    def _random(self, *shape: int) -> Tensor:
        """Numbers that every activation type holds exactly."""
        return torch.randn(shape, generator=self._generator).bfloat16().float()

    def _activations(self, rows: int, columns: int) -> Tensor:
        return self._random(rows, columns).to(self._ops.device, self._ops.activation_dtype)

    def _weight(self) -> WeightRows:
        weight = self._random(_HIDDEN, _HIDDEN) / 16
        return WeightRows(_HIDDEN, _HIDDEN, lambda start, stop: weight[start:stop])

    def _integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)
