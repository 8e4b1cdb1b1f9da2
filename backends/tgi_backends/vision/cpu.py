"""A tower's matmuls, attention and GELU on our C++ kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tgi_backends.checkpoints.checkpoint import Tensors
from tgi_backends.ops.cpu import CpuOps
from tgi_backends.ops.interface import Heads, KvCache, Scores, Step, WeightRows
from tgi_backends.vision.loading import read_floats, replace_attribute


class Kernels(TorchFunctionMode):
    """Inside a `with` block, they take the place of torch's on that thread. Their threads are not the decoder's."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__()
        self._ops = CpuOps(dtype, threads)
        self._caches: dict[Heads, KvCache] = {}

    def take_linears(self, model: Any, tensors: Tensors) -> Tensors:
        """Returns the tensors that are left for torch."""
        left = dict(tensors)
        for name, module in list(model.named_modules()):
            if type(module) is torch.nn.Linear and f"{name}.weight" in left:
                weight, bias = left.pop(f"{name}.weight"), left.pop(f"{name}.bias", None)
                packed = PackedLinear(self._ops, read_floats(weight), read_floats(bias) if bias else None)
                replace_attribute(model, name, packed)
        return left

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.gelu:
            return self._gelu(*args, **kwargs)
        if func is functional.scaled_dot_product_attention and _is_plain(*args, **kwargs):
            return self._attend(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = torch.empty_like(rows)
        self._ops.activate(rows, "gelu_tanh" if approximate == "tanh" else "gelu", out)
        return out.view(x.shape)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All are `[tiles, heads, tokens, size]`. Each tile runs as a prompt whose tokens all see each other."""
        tiles, count, tokens, size = query.shape
        heads, slots = Heads(count, count, size, 1), torch.arange(tokens, dtype=torch.int32)
        if heads not in self._caches or len(self._caches[heads].data) < tokens:
            self._caches[heads] = self._ops.allocate_cache(tokens, heads)
        whole = torch.tensor([0, tokens], dtype=torch.int32)
        step = Step(slots, slots, whole, whole[1:], whole[:1], slots[None], slots[:0], 0, tokens)
        scores = Scores(scale or size**-0.5, visible=whole.repeat(tokens, 1))
        out = query.new_empty(tiles, tokens, count, size)
        for tile in range(tiles):
            qkv = torch.cat([part[tile].transpose(0, 1) for part in (query, key, value)], dim=1).flatten(1)
            self._ops.rope_store(qkv, None, slots, self._caches[heads], heads, None)
            self._ops.attend(qkv, step, self._caches[heads], heads, scores, out[tile].flatten(1))
        return out.transpose(1, 2)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, *others: object, **options: Any) -> bool:
    is_masked = others or options.get("attn_mask") is not None or options.get("is_causal")
    return not is_masked and query.dim() == 4 and query.shape == key.shape == value.shape and query.shape[3] % 2 == 0


class PackedLinear(torch.nn.Module):
    def __init__(self, ops: CpuOps, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._ops = ops
        rows = WeightRows(len(weight), weight.shape[1], lambda start, stop: weight[start:stop])
        self._matrix = ops.pack([rows], None if bias is None else bias.float())

    def forward(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        out = x.new_empty(*x.shape[:-1], matrix.outputs)
        self._ops.linear(x.reshape(-1, matrix.inputs).contiguous(), matrix, out.view(-1, matrix.outputs))
        return out
