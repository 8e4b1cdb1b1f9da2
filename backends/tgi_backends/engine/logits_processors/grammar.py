"""Bans the tokens that a request's grammar does not allow next."""

import numpy as np
import torch
from torch import Tensor

from tgi_backends.engine.logits_processors.base import LogitsProcessor, Target, Workspace, is_too_short, pack_bits
from tgi_backends.options.sampling import SamplingParams


class GrammarMask(LogitsProcessor):
    needs_last_token = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._all_but_eos = pack_bits(~np.isin(np.arange(32 * workspace.mask_words), workspace.eos_ids))

    @staticmethod
    def is_wanted(params: SamplingParams) -> bool:
        return params.grammar is not None

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        allowed = np.empty((len(targets), self.workspace.mask_words), np.int32)
        for words, (_, generation, length, _, drafted) in zip(allowed, targets, strict=True):
            assert generation.constraint
            try:
                generation.constraint.follow(generation.sequence.tokens)
                words[:] = generation.constraint.mask(drafted)
            except ValueError as error:  # the matcher has met one of its limits
                generation.error = f"`grammar`: {error}"
                words[:] = -1
            if is_too_short(generation, length):
                without_eos = words & self._all_but_eos
                for token in generation.params.stop_token_ids:
                    without_eos.view(np.uint8)[token // 8] &= 0xFF ^ (1 << token % 8)
                if without_eos.any():  # a grammar that is complete allows nothing but EOS
                    words[:] = without_eos
        self._ban(logits, [target.row for target in targets], ~allowed)

    def _ban(self, logits: Tensor, rows: list[int], masks: np.ndarray) -> None:
        if logits.is_cpu and not self.workspace.model.runner.buckets:  # numpy takes a third of torch's time
            on_host = logits.numpy()
            for row, mask in zip(rows, masks.view(np.uint8), strict=True):
                flags = np.unpackbits(mask, count=on_host.shape[1], bitorder="little")
                np.copyto(on_host[row], -np.inf, where=flags.view(np.bool_))
        else:
            for row, banned in zip(rows, self.workspace.unpack(masks), strict=True):
                logits[row].masked_fill_(banned, -torch.inf)
