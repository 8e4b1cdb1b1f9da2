"""A transformers model with our attention and KV cache plugged in, so that a step is one unpadded pass."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from tgi_backends.models.transformers_backend.network import TransformersNetwork
from tgi_backends.ops.interface import Heads, KvCache, Scores, Step

_NAME = "lightshard"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class PluggedNetwork(TransformersNetwork):
    def plug_in(self) -> None:
        """Raises if the model is not of a kind that this fits. Its results must still be checked."""
        model, config = self.model, self.model.config
        is_plain = _PLAIN_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        if not (model.is_backend_compatible() and is_plain) or getattr(config, "attention_chunk_size", None):
            raise NotImplementedError("its attention cannot be replaced")
        AttentionInterface.register(_NAME, _attention)
        # Our attention builds no mask. All that it needs of one is the window.
        AttentionMaskInterface.register(_NAME, lambda local_size=None, **_: local_size)
        model.set_attn_implementation(_NAME)
        with torch.no_grad():
            token = torch.zeros(1, 1, dtype=torch.long, device=self.ops.device)
            model(token, use_cache=False, lightshard_attend=self._note_heads)
        if len(self.cached_heads) != len(self.spec.layers):
            raise NotImplementedError("not every layer is one of attention")

    def compute(self, step: Step, caches: Sequence[KvCache]) -> None:
        assert step.positions is not None
        remaining = iter(zip(caches, self.cached_heads, strict=True))
        rotaries = [self.model.base_model.rotary_emb] if self.spec.ropes else []
        for rotary in rotaries:
            rotary.forward = partial(_turn_each_sequence, rotary.forward, step)
        try:
            logits = self.model(
                step.token_ids[None].long(),
                position_ids=step.positions[None].long(),
                use_cache=False,
                logits_to_keep=step.output_rows.long(),
                lightshard_attend=lambda *arguments: self._attend(step, *next(remaining), *arguments),
            ).logits[0]
        finally:
            for rotary in rotaries:
                del rotary.forward
        self.outputs[: len(logits)] = logits[:, : self.spec.vocab_size]

    def _note_heads(self, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
        if key.shape != value.shape:
            raise NotImplementedError("its keys and values differ in size")
        heads, kv_heads = query.shape[1], key.shape[1]
        self.cached_heads.append(Heads(heads, kv_heads, query.shape[2], heads // kv_heads))
        return query

    def _attend(
        self,
        step: Step,
        cache: KvCache,
        heads: Heads,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        ops = self.ops
        qkv = torch.cat([query, key, value], dim=1).flatten(1).to(ops.activation_dtype)
        out = qkv.new_empty(len(qkv), heads.query * heads.size)
        ops.rope_store(qkv, None, step.slots, cache, heads, None)
        ops.attend(qkv, step, cache, heads, Scores(scale or heads.size**-0.5, cap, window=window), out)
        return out.view(query.shape).to(query.dtype)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, window: Any, lightshard_attend: Any, **options: Any
) -> tuple[Tensor, None]:
    """Transformers gives `[1, heads, tokens, size]`, and takes `[1, tokens, heads, size]`."""
    if torch.is_tensor(window) or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("it adds terms of its own to the attention scores")
    by_row = (part[0].transpose(0, 1) for part in (query, key, value))
    window = window or options.get("sliding_window")
    return lightshard_attend(*by_row, options.get("scaling"), window, options.get("softcap"))[None], None


def _turn_each_sequence(
    rotary: Callable[..., tuple[Tensor, Tensor]], step: Step, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    """Dynamic RoPE scales by the batch's last position, but each sequence needs the length of its own prompt."""
    assert step.prompt_lengths is not None
    angles = []
    for start, stop in pairwise(step.row_starts.tolist()):
        rotary(x, position_ids[:, :1] * 0)  # it remembers the longest length until it sees a short one
        positions = torch.cat([position_ids[0, start:stop], step.prompt_lengths[start : start + 1] - 1])
        angles.append([part[:, :-1] for part in rotary(x, positions[None])])
    return tuple(torch.cat(parts, dim=1) for parts in zip(*angles, strict=True))
