"""What a prompt's images, or an encoder, change about its tokens: their inputs, their positions and what they see.

A model with cross-attention keeps its memory, which is the images' features or the encoder's input, in the first
positions of the sequence. Those are scheduled, cached and pre-empted like any prompt tokens.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tgi_backends.common.errors import RequestError
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.vision import VisionSpec

# The columns of a table that has a row for each token. A range is a first position and the one after the last.
VISIBLE = slice(0, 2)  # the range that self-attention sees
MEMORY_VISIBLE = slice(2, 4)  # and cross-attention
AXES = slice(4, 7)  # M-RoPE's positions: time, row and column
READS_MEMORY = slice(7, 8)  # the bits of a float32 gate logit
COLUMNS = 8
_CLOSED, _OPEN = np.array([-100, 100], np.float32).view(np.int32)
_FIRST_ROW = np.array([0, 1, 0, 0, 0, 0, 0, _CLOSED], np.int32)
_NEXT_ROW = np.array([0, 1, 0, 0, 1, 1, 1, 0], np.int32)  # what each token of plain text adds to the one before


class EncodedImage(NamedTuple):
    digest: bytes
    features: Tensor  # [rows, width], on the CPU
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, for M-RoPE
    padding: int = 0  # how many of the last rows come from tiles that only fill it up


def plain_rows(positions: Sequence[int] | np.ndarray) -> np.ndarray:
    return _FIRST_ROW + np.asarray(positions, np.int32)[:, None] * _NEXT_ROW


@dataclass(eq=False)
class Layout:
    tokens: list[int]  # the sequence's: the memory, then the prompt
    table: np.ndarray  # has one more row, for the first generated token
    memory: int = 0  # positions
    spans: list[range] = field(default_factory=list)  # whose tokens see each other, and so must share a step
    # What the prefix cache must match at a position besides the token, since later keys and values depend on it.
    marks: dict[int, Hashable] = field(default_factory=dict)
    features: list[tuple[int, Tensor]] = field(default_factory=list)  # runs of rows, each with its first position

    @property
    def is_encoded(self) -> bool:
        """Whether its memory is an encoder's input."""
        return self.memory > 0 and not self.features

    def rows(self, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop, dtype=np.int32)
        listed = np.minimum(positions, len(self.tokens))
        return self.table[listed] + (positions - listed)[:, None] * _NEXT_ROW

    def features_within(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        for first, rows in self.features:
            if first < stop and start < first + len(rows):
                yield max(first, start), rows[max(start - first, 0) : stop - first]

    def span_at(self, position: int) -> range | None:
        return next((span for span in self.spans if position in span), None)

    def last_cut(self, position: int) -> int:
        """The nearest place, at `position` or before it, where a chunk or a hit in the prefix cache may end."""
        span = self.span_at(position)
        return span.start if span else position


def lay_out(spec: ModelSpec, prompt_ids: Sequence[int], images: Sequence[EncodedImage] = ()) -> Layout | None:
    """None for a prompt that is plain text to a decoder."""
    if spec.encoder:
        return _encoder_layout(list(prompt_ids), spec.encoder.start_token)
    if not images:
        return None
    assert spec.vision
    places = np.flatnonzero(np.asarray(prompt_ids) == spec.vision.token_id)
    expected = len(images) if spec.vision.is_memory else sum(len(image.features) for image in images)
    if len(places) != expected:
        raise RequestError(
            f"The prompt has {len(places)} image tokens, and its images call for {expected}. "
            "Leave the model's image token out of the text, and do not truncate an image."
        )
    return (_memory_layout if spec.vision.is_memory else _inline_layout)(spec.vision, list(prompt_ids), images, places)


def _encoder_layout(prompt: list[int], start_token: int) -> Layout:
    size = len(prompt)
    table = plain_rows(np.arange(size + 2))
    table[:size, VISIBLE] = table[size:, MEMORY_VISIBLE] = 0, size
    table[size:, VISIBLE.start] = size
    return Layout([*prompt, start_token], table, size, [range(size)], {0: tuple(prompt)})


def _inline_layout(vision: VisionSpec, prompt: list[int], images: Sequence[EncodedImage], places: np.ndarray) -> Layout:
    layout = Layout(prompt, plain_rows(np.arange(len(prompt) + 1)))
    for image in images:
        own, places = np.split(places, [len(image.features)])
        layout.marks[int(own[0])] = image.digest
        done = 0
        for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1):  # text may stand between an image's tiles
            layout.features.append((int(run[0]), image.features[done : done + len(run)]))
            done += len(run)
            if vision.mask == "image":
                layout.spans += [range(first, first + vision.rows) for first in run[:: vision.rows].tolist()]
        if image.grid:
            _place_on_grid(layout.table[:, AXES], own, *image.grid)
    if vision.mask == "prompt":
        layout.spans, layout.marks = [range(len(prompt))], {0: (tuple(prompt), *layout.marks.values())}
    for span in layout.spans:
        layout.table[span.start : span.stop, VISIBLE.stop - 1] = span.stop
    return layout


def _place_on_grid(axes: np.ndarray, own: np.ndarray, height: int, width: int) -> None:
    """An image's tokens share one time. The text after it goes on from the largest of their positions."""
    rows, columns = np.divmod(np.arange(len(own)), width)
    axes[own] = axes[own[0]] + np.stack([0 * rows, rows, columns], axis=1)
    axes[own[-1] + 1 :] -= len(own) - max(height, width)


def _memory_layout(vision: VisionSpec, prompt: list[int], images: Sequence[EncodedImage], places: np.ndarray) -> Layout:
    """All padding comes last in the memory, so that what a token reads is one range."""
    runs = [image.features[: len(image.features) - image.padding] for image in images]
    runs += [image.features[-image.padding :] for image in images if image.padding]
    *starts, size = np.cumsum([0, *map(len, runs)]).tolist()
    table = plain_rows(np.arange(size + len(prompt) + 1))
    table[size:, VISIBLE.start] = size
    if vision.mask == "last images":  # Mllama's tokens before the first image read all of the memory
        table[size:, MEMORY_VISIBLE] = 0, size
    first = 0
    for index, place in enumerate(places):
        if not (vision.mask == "last images" and index and places[index - 1] == place - 1):
            first = starts[index]
        table[size + place :, MEMORY_VISIBLE] = first, starts[index] + len(runs[index])
    table[size + places[0] :, READS_MEMORY] = _OPEN
    marks: dict[int, Hashable] = {0: tuple(image.digest for image in images)}
    for place, stop in pairwise([*places, len(prompt) + 1]):
        if vision.end_token is not None and vision.end_token in prompt[place : min(stop, len(prompt) - 1)]:
            after = size + prompt.index(vision.end_token, place) + 1
            table[after : size + stop, MEMORY_VISIBLE] = 0
            marks[after] = "no image"  # as output, the same tokens would have gone on reading it
    return Layout([0] * size + prompt, table, size, [], marks, list(zip(starts, runs, strict=True)))
