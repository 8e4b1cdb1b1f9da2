"""Rules that add a fixed amount to a few tokens' logits."""

import math

from torch import Tensor

from tgi_backends.engine.logits_processors.base import LogitsProcessor, Target, is_too_short
from tgi_backends.options.sampling import SamplingParams


class LogitBias(LogitsProcessor):
    @staticmethod
    def is_wanted(params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        indices: list[int] = []
        biases: list[float] = []
        vocab_size = logits.shape[1]
        for row, generation, _, _, _ in targets:
            by_token = generation.params.logit_bias or {}
            indices += [row * vocab_size + token for token in by_token]
            biases += by_token.values()
        self.workspace.add(logits, indices, biases)


class MinLength(LogitsProcessor):
    """Bans EOS and stop tokens until `min_new_tokens`. With a grammar, which may need them, its mask does so."""

    @staticmethod
    def is_wanted(params: SamplingParams) -> bool:
        return params.min_new_tokens > 0 and not params.grammar

    def apply(self, logits: Tensor, targets: list[Target]) -> None:
        vocab_size = logits.shape[1]
        indices = [
            row * vocab_size + token
            for row, generation, length, _, _ in targets
            if is_too_short(generation, length)
            for token in (*self.workspace.eos_ids, *generation.params.stop_token_ids)
        ]
        self.workspace.add(logits, indices, [-math.inf] * len(indices))
