"""The few sizes that steps are padded to, so that one CUDA graph serves many steps."""

from bisect import bisect_left
from collections.abc import Sequence

from tgi_backends.models.inputs import Capacity, Shape
from tgi_backends.models.plan import StepPlan

_BATCH_SIZES = (1, 2, 4, *range(8, 65, 8), *range(80, 257, 16), *range(320, 513, 64))
# Padding costs arithmetic on every step, and each bucket costs time at start-up.
_TOKEN_COUNTS = (
    16,
    *range(32, 513, 32),
    *range(640, 2049, 128),
    *range(2560, 4097, 512),
    *range(5120, 16385, 1024),
)


class Buckets:
    def __init__(self, capacity: Capacity, batch_sizes: Sequence[int] | None = None) -> None:
        """`batch_sizes` are those of steps that only decode. A larger batch runs like a step with prompts."""
        self._most_sequences = capacity.output_rows
        self.outputs = _up_to(_BATCH_SIZES, capacity.output_rows)
        self.tokens = _up_to(_TOKEN_COUNTS, capacity.step_tokens)
        self.decoding = sorted({min(size, capacity.output_rows) for size in batch_sizes or self.outputs})

    def fit(self, plan: StepPlan) -> Shape | None:
        """The shape to pad the plan to, if one holds it."""
        tokens, sequences, outputs = len(plan.token_ids), len(plan.table_rows), len(plan.output_rows)
        if tokens == sequences == outputs <= self.decoding[-1]:
            return self.decoding_shape(_next(self.decoding, tokens))
        if sequences > self._most_sequences:
            return None
        return self.mixed_shape(_next(self.tokens, tokens), outputs and _next(self.outputs, outputs))

    def decoding_shape(self, tokens: int) -> Shape:
        return Shape(tokens, tokens, tokens, decode_count=tokens, longest_query=1)

    def mixed_shape(self, tokens: int, outputs: int) -> Shape:
        return Shape(tokens, min(tokens, self._most_sequences), outputs, decode_count=0, longest_query=tokens)

    def shapes(self) -> list[Shape]:
        """Shapes that between them use every graph. The largest come first, so that the others fit in their memory."""
        shapes = [self.mixed_shape(tokens, 0) for tokens in self.tokens]
        shapes += [self.mixed_shape(self.tokens[0], outputs) for outputs in self.outputs]
        shapes += map(self.decoding_shape, self.decoding)
        return sorted(shapes, key=lambda shape: max(shape.tokens, shape.outputs), reverse=True)


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    return [*(size for size in sizes if size < most), most]


def _next(sizes: Sequence[int], least: int) -> int:
    return sizes[bisect_left(sizes, least)]
