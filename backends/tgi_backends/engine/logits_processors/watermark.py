"""TGI's watermark: the last token picks a pseudo-random "green list" of tokens, whose logits are raised."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tgi_backends.engine.logits_processors.base import LogitsProcessor, Target, pack_bits
from tgi_backends.options.sampling import SamplingParams

_KEY = 15485863  # TGI's, so that its detectors work


class Watermark(LogitsProcessor):
    needs_last_token = True

    @staticmethod
    def is_wanted(params: SamplingParams) -> bool:
        return params.watermark

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        kvargs = self.workspace.model.kvargs
        masks = np.stack([_green_list(one.last_token(), logits.shape[1], kvargs.watermark_gamma) for one in targets])
        for target, green in zip(targets, self.workspace.unpack(masks), strict=True):
            logits[target.row].add_(green, alpha=kvargs.watermark_delta)


@lru_cache(64)
def _green_list(last_token: int, vocab_size: int, share: float) -> np.ndarray:
    """As a bit for each token id."""
    generator = torch.Generator().manual_seed(_KEY * last_token)
    green = np.zeros(vocab_size + -vocab_size % 32, np.bool_)
    green[torch.randperm(vocab_size, generator=generator)[: int(share * vocab_size)].numpy()] = True
    return pack_bits(green)
