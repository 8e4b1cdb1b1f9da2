"""Sizes the chunks of prompts, so that decoding sequences do not wait too long for their next tokens."""

from bisect import bisect_right
from collections.abc import Sequence

from tgi_backends.specs.model import MlpSpec, ModelSpec


class Pacer:
    """Learns from the time that steps take how many tokens fit in `seconds`.

    A token deep in a long sequence attends to more, so it costs more than one: see `cost`.
    """

    def __init__(self, spec: ModelSpec, seconds: float, sizes: Sequence[int]) -> None:
        """`sizes` are the token counts that suit the kernels. Prompts get at least the smallest."""
        self._seconds = seconds
        self._sizes = sizes
        self._tokens = float(sizes[0])
        self._depth = _depth_where_attention_equals_matmuls(spec)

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


def _depth_where_attention_equals_matmuls(spec: ModelSpec) -> float:
    """The position at which a token's attention costs as much as its matmuls, which multiply twice as fast."""
    attention, mlp = spec.attention, spec.layers[-1].mlp
    used = [mlp] if isinstance(mlp, MlpSpec) else [mlp.expert] * mlp.experts_per_token + [mlp.shared]
    columns = 2 * (attention.heads + attention.kv_heads) * attention.head_dim
    columns += sum((2 + each.gated) * each.size for each in used if each)
    return max(spec.hidden_size * columns / (4 * attention.heads * spec.layers[0].cache.head_dim), 512)
