"""Sizes the chunks of prompts, so that decoding sequences do not wait too long for their next tokens."""

from bisect import bisect_right
from collections.abc import Sequence

from tgi_backends.specs.model import ModelConfig


class Pacer:
    """Learns from the time that steps take how many tokens fit in `seconds`.

    A token deep in a long sequence attends to more, so it costs more than one: see `cost`.
    """

    def __init__(self, config: ModelConfig, seconds: float, sizes: Sequence[int]) -> None:
        """`sizes` are the token counts that steps run best at. Prompts get the smallest however slow steps are."""
        self._seconds = seconds
        self._sizes = sizes
        self._tokens = float(sizes[0])
        self._depth = _depth_where_attention_equals_matmuls(config)

    def cost(self, position: int) -> float:
        return 1 + position / self._depth

    def allowance(self, decoding: int) -> int:
        """The total cost of the prompt tokens that fit in a step beside `decoding` other tokens."""
        size = self._sizes[max(bisect_right(self._sizes, self._tokens) - 1, 0)]
        return max(size - decoding, self._sizes[0])

    def learn(self, tokens: float, seconds: float) -> None:
        """From a step that had a chunk of a prompt. `tokens` is the total cost of its tokens."""
        fitting = tokens * self._seconds / max(seconds, 1e-9)
        # Part of a step's time is fixed, so a small, quick step only shows that at least so many fit.
        self._tokens = fitting if seconds > self._seconds else max(self._tokens, fitting)


def _depth_where_attention_equals_matmuls(config: ModelConfig) -> float:
    """Counts multiplications, and takes attention's to be half as fast."""
    moe = config.moe
    mlp = moe.experts_per_token * moe.expert_size + moe.shared_expert_size if moe else config.intermediate_size
    weights = config.hidden_size * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * mlp)
    return max(weights / (4 * config.heads * config.head_dim or 1), 512)
