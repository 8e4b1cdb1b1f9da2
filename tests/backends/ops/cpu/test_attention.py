from itertools import accumulate

import pytest
import torch

from tests.backends.ops.cpu.inputs import REFERENCE, assert_close, gaps_are_intact, integers, spaced
from tests.backends.ops.options import (
    PUBLISHED_HEADS,
    TEMPERATURE,
    each_rotation,
    each_visibility,
    hide_unseen,
    random_bias,
    random_head_norm,
    visible_ranges,
)
from tgi_backends.ops.cpu import CpuOps
from tgi_backends.ops.interface import KV_DTYPES, HeadNorm, Heads, KvCache, Scores, Step
from tgi_backends.ops.reference import read_cache, write_cache

HEADS = [
    Heads(query=3, kv=1, size=64, group=3),
    Heads(query=2, kv=2, size=4, group=1),
    Heads(query=4, kv=3, size=22, group=2, offset=1),
    Heads(query=7, kv=1, size=80, group=8),
    Heads(query=1, kv=1, size=256, group=1),
]
each_heads = pytest.mark.parametrize("heads", HEADS, ids=lambda heads: f"{heads.query}x{heads.kv}x{heads.size}")
each_cache = pytest.mark.parametrize("kv_format", [None, *KV_DTYPES])


def random_qkv(rows, heads):
    return spaced(rows, (heads.query + 2 * heads.kv) * heads.size)


def make_step(table, counts, lengths):
    """Sequence i uses the table's row i from the end."""
    unused = integers([])
    table_rows = integers(range(len(table) - 1, len(table) - 1 - len(counts), -1))
    starts = integers([0, *accumulate(counts)])
    return Step(unused, unused, starts, integers(lengths), table_rows, table, unused, 0, max(counts))


def fill_cache(ops, heads, lengths, kv_format=None):
    """Scatter the sequences over a cache whose other slots hold NaNs."""
    slots = len(lengths) * max(lengths)
    cache, table = ops.allocate_cache(slots, heads, kv_format), integers(torch.randperm(slots)).view(len(lengths), -1)
    cache.data.view(torch.uint8).fill_(0xFF)
    for row, length in zip(table.flip(0), lengths, strict=True):
        write_cache(cache, row[:length], torch.randn(length, 2 * heads.kv, heads.size))
    return cache, table


def tolerance_on(cache):
    """Beside an int16 cache, queries and softmax weights are rounded too. Float16's own step is 1e-3."""
    return 1e-3 if cache.data.dtype == torch.int16 else 2e-5


def attend(ops, qkv, step, cache, heads, slopes=None, window=None, scale=None, soft_cap=None, **options):
    out = spaced(len(qkv), heads.query * heads.size)
    ops.attend(qkv, step, cache, heads, Scores(scale or heads.size**-0.5, soft_cap, slopes, window, **options), out)
    assert gaps_are_intact(out)
    return out


@each_heads
@pytest.mark.parametrize(("rotated", "normed"), [(True, False), (True, True), (False, True), (False, False)])
def test_rope_store(make_ops, heads, rotated, normed):
    norm = HeadNorm(torch.randn(heads.size), torch.randn(heads.size), 0.1) if normed else None
    check_rope_store(make_ops(torch.float32), heads, heads.size * rotated, False, norm)


@pytest.mark.parametrize("heads", HEADS[2:4], ids=["ragged", "whole vectors"])
@each_rotation
def test_other_rotations_and_head_norms(make_ops, heads, rotated, interleaved, norm):
    check_rope_store(make_ops(torch.float32), heads, rotated, interleaved, norm and random_head_norm(heads, *norm))


@pytest.mark.parametrize("rotated", [3, 6])
def test_a_rotation_that_does_not_fit_a_head_is_refused(rotated):
    ops, heads = CpuOps(torch.float32, 1), HEADS[1]
    with pytest.raises(ValueError, match="odd or wider than a head"):
        ops.rope_store(
            random_qkv(1, heads), spaced(1, rotated), integers([0]), ops.allocate_cache(1, heads), heads, None
        )


def check_rope_store(ops, heads, rotated, interleaved, norm):
    qkv, slots, rotation = random_qkv(5, heads), integers([7, 0, 3, 8, 4]), spaced(5, rotated) if rotated else None
    expected_qkv, cache = qkv.clone(), ops.allocate_cache(9, heads)
    expected_cache = KvCache(torch.zeros(cache.data.shape))
    REFERENCE.rope_store(expected_qkv, rotation, slots, expected_cache, heads, norm, interleaved)
    ops.rope_store(qkv, rotation, slots, cache, heads, norm, interleaved)
    assert_close(qkv, expected_qkv)
    assert_close(cache.data, expected_cache.data)
    assert gaps_are_intact(qkv)


@each_cache
def test_entries_are_rounded_as_torch_rounds_them(make_ops, kv_format):
    ops, heads, slots = make_ops(torch.bfloat16), Heads(query=1, kv=2, size=22, group=1), integers(range(200))
    qkv = torch.randn(200, 5 * 22) * torch.logspace(-9, 4, 200)[:, None]
    qkv[::2] = qkv[::2].bfloat16()  # many ties
    cache = ops.allocate_cache(200, heads, kv_format)
    expected = KvCache(cache.data.clone(), None if cache.scales is None else cache.scales.clone())
    REFERENCE.rope_store(qkv, None, slots, expected, heads, None)
    ops.rope_store(qkv, None, slots, cache, heads, None)
    assert torch.equal(read_cache(cache, slots), read_cache(expected, slots))


def test_a_float16_cache_saturates(make_ops):
    ops, heads = make_ops(torch.bfloat16), Heads(query=1, kv=1, size=2, group=1)
    cache = ops.allocate_cache(1, heads)
    ops.rope_store(torch.tensor([[0, 0, 1e9, -1e9, 1, 7e4]]), None, integers([0]), cache, heads, None)
    assert cache.data.flatten().tolist() == [65504, -65504, 1, 65504]


@each_heads
@pytest.mark.parametrize(("alibi", "window"), [(False, None), (True, None), (False, 1), (True, 70)])
def test_attend(make_ops, heads, alibi, window):
    ops, counts, lengths = make_ops(torch.float32), [1, 1, 1, 67, 9], [1, 64, 131, 67, 140]
    cache, table = fill_cache(ops, heads, lengths)
    for index, (count, length) in enumerate(zip(counts, lengths, strict=True), 1):  # what has left the window is a NaN
        table[-index, : max(length - count + 1 - (window or length), 0)] = table[-1, -1]
    slopes = torch.rand(heads.query) if alibi else None
    arguments = random_qkv(sum(counts), heads), make_step(table, counts, lengths), cache, heads, slopes, window
    assert_close(attend(ops, *arguments), attend(REFERENCE, *arguments))


@pytest.mark.parametrize("heads", HEADS[:3:2], ids=["whole vectors", "ragged"])
@pytest.mark.parametrize(
    ("soft_cap", "alibi", "window", "kv_format"),
    [(None, False, None, None), (50, False, None, None), (3, True, 70, "int8")],
)
def test_attend_with_a_scale_and_a_soft_cap(make_ops, heads, soft_cap, alibi, window, kv_format):
    ops, counts, lengths = make_ops(torch.float16), [1, 1, 67, 9], [1, 131, 67, 140]
    cache, table = fill_cache(ops, heads, lengths, kv_format)
    slopes = torch.rand(heads.query) if alibi else None
    arguments = random_qkv(sum(counts), heads), make_step(table, counts, lengths), cache, heads, slopes, window
    assert_close(
        attend(ops, *arguments, 0.9, soft_cap), attend(REFERENCE, *arguments, 0.9, soft_cap), tolerance_on(arguments[2])
    )


@each_cache
@pytest.mark.parametrize("heads", HEADS[:3:2], ids=["whole vectors", "ragged"])
def test_attend_on_narrow_caches(make_ops, heads, kv_format):
    ops, counts, lengths = make_ops(torch.float16), [1, 10], [90, 70]
    cache, table = fill_cache(ops, heads, lengths, kv_format)
    arguments = random_qkv(sum(counts), heads), make_step(table, counts, lengths), cache, heads
    assert_close(attend(ops, *arguments), attend(REFERENCE, *arguments), tolerance_on(arguments[2]))


@pytest.mark.parametrize("heads", HEADS[:3:2], ids=["whole vectors", "ragged"])
@pytest.mark.parametrize(
    ("sinks", "options"),
    [
        (False, {"chunk": 1}),
        (False, {"chunk": 65}),
        (False, {"temperature": TEMPERATURE, "soft_cap": 3}),
        (True, {"window": 70}),
        (True, {"chunk": 32, "temperature": TEMPERATURE}),
    ],
    ids=str,
)
def test_attend_with_chunks_sinks_and_a_temperature(make_ops, heads, sinks, options):
    ops, counts, lengths = make_ops(torch.float16), [1, 1, 1, 67, 19], [1, 65, 131, 67, 140]
    cache, table = fill_cache(ops, heads, lengths)
    options = {"sinks": torch.tensor([3, -torch.inf, 200, -1])[: heads.query] if sinks else None, **options}
    arguments = random_qkv(sum(counts), heads), make_step(table, counts, lengths), cache, heads
    assert_close(
        attend(ops, *arguments, **options), attend(REFERENCE, *arguments, **options), tolerance_on(arguments[2])
    )


def with_visibility(ops, heads, sequences, pattern, reach):
    """The arguments and the options of `attend`. What no token sees is a NaN."""
    counts, lengths = zip(*sequences, strict=True)
    cache, table = fill_cache(ops, heads, lengths)
    step, visible = make_step(table, counts, lengths), pattern and visible_ranges(pattern, sequences)
    if pattern:
        hide_unseen(step, visible, int(table[-1, -1]))
    return (random_qkv(sum(counts), heads), step, cache, heads), {
        "visible": visible,
        "relative_bias": random_bias(heads, reach),
    }


@each_visibility
def test_the_reference_sees_its_ranges_and_adds_the_relative_bias(pattern, window, reach):
    heads, sequences = HEADS[1], [(1, 1), (1, 40), (45, 45), (44, 120)]
    (qkv, step, cache, _), options = with_visibility(REFERENCE, heads, sequences, pattern, reach)
    tokens = [
        (row, at) for row, (new, end) in zip(step.table_rows, sequences, strict=True) for at in range(end - new, end)
    ]
    expected = torch.zeros(len(qkv), heads.query, heads.size)
    for token, (row, position) in enumerate(tokens):
        first, end = options["visible"][token].tolist() if pattern else (0, position + 1)
        seen = [key for key in range(first, end) if not window or position - key < window]
        keys, values = cache.data[step.slot_table[row, seen]].chunk(2, dim=1)
        for head, query in enumerate(qkv[token].view(-1, heads.size)[: heads.query]):
            scores = keys[:, head] @ query / 2
            if reach:
                scores += options["relative_bias"][
                    head, [reach + max(min(key - position, reach), -reach) for key in seen]
                ]
            expected[token, head] = scores.softmax(0) @ values[:, head]
    assert_close(attend(REFERENCE, qkv, step, cache, heads, window=window, **options), expected.flatten(1))


@pytest.mark.parametrize("heads", HEADS[:3], ids=["whole vectors", "ungrouped", "ragged"])
@each_visibility
def test_attend_with_visible_ranges_and_a_relative_bias(make_ops, heads, pattern, window, reach):
    ops, sequences = make_ops(torch.float16), [(1, 1), (1, 131), (67, 67), (3, 70), (200, 330)]
    arguments, options = with_visibility(ops, heads, sequences, pattern, reach)
    assert_close(
        attend(ops, *arguments, window=window, **options),
        attend(REFERENCE, *arguments, window=window, **options),
        tolerance_on(arguments[2]),
    )


@pytest.mark.parametrize("seen", [(-1, 2), (3, 2), (0, 6)])
def test_a_range_outside_its_sequence_is_refused(seen):
    ops, heads = CpuOps(torch.float32, 1), HEADS[1]
    cache, table = fill_cache(ops, heads, [5])
    with pytest.raises(ValueError, match="sees past its sequence"):
        attend(ops, random_qkv(1, heads), make_step(table, [1], [5]), cache, heads, visible=integers([seen]))


@pytest.mark.parametrize("heads", PUBLISHED_HEADS, ids=str)
def test_attend_with_the_heads_of_published_models(make_ops, heads):
    ops, counts, lengths = make_ops(torch.float16), [1, 7], [70, 9]
    cache, table = fill_cache(ops, heads, lengths)
    arguments = random_qkv(sum(counts), heads), make_step(table, counts, lengths), cache, heads
    assert_close(attend(ops, *arguments), attend(REFERENCE, *arguments), tolerance_on(arguments[2]))


def test_a_common_prefix_in_an_earlier_chunk_is_not_read(make_ops):
    ops, heads, counts, lengths = make_ops(torch.float32), HEADS[2], [1] * 24, [140] * 24
    cache, table = fill_cache(ops, heads, lengths)
    table[:, :130] = table[0, :130]
    arguments = random_qkv(24, heads), make_step(table, counts, lengths), cache, heads
    expected = attend(REFERENCE, *arguments, chunk=100)
    cache.data[table[0, :100]] = torch.nan
    assert_close(attend(ops, *arguments, chunk=100), expected)


def test_attend_with_scores_far_apart(make_ops):
    ops, heads = make_ops(torch.float32), HEADS[0]
    cache, table = fill_cache(ops, heads, [300])
    arguments = 60 * random_qkv(8, heads), make_step(table, [8], [300]), cache, heads
    assert_close(attend(ops, *arguments), attend(REFERENCE, *arguments), 2e-4)


@pytest.mark.parametrize("heads", HEADS[:3:2], ids=["whole vectors", "ragged"])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 70}, {"soft_cap": 5}, {"chunk": 70, "sinks": torch.arange(4.0), "temperature": TEMPERATURE}],
    ids=["plain", "window", "soft cap", "chunk, sinks and temperature"],
)
def test_chunks_give_the_same_bits_as_the_whole(make_ops, heads, options):
    ops, counts = make_ops(torch.float16), [1, 62, 1, 1, 2, 33, 1, 49]
    cache, table = fill_cache(ops, heads, [150])
    qkv = 8 * random_qkv(150, heads)
    chunks = [
        attend(ops, chunk, make_step(table, [len(chunk)], [length]), cache, heads, **options)
        for chunk, length in zip(qkv.split(counts), accumulate(counts), strict=True)
    ]
    assert torch.equal(torch.cat(chunks), attend(ops, qkv, make_step(table, [150], [150]), cache, heads, **options))


@pytest.mark.parametrize("heads", HEADS[:3:2], ids=["whole vectors", "ragged"])
def test_sequences_with_a_common_prefix_give_the_same_bits_as_alone(make_ops, heads):
    ops, counts, lengths = make_ops(torch.float16), [1, 1, 3, 1] * 12, [131, 129, 150, 70] * 12
    cache, table = fill_cache(ops, heads, lengths)
    table[::2, :130] = table[-1, :130]
    table[1::4, :128] = table[-1, :128]
    qkv, slopes = random_qkv(sum(counts), heads), torch.rand(heads.query) / 20
    alone = [
        attend(ops, rows, make_step(table[: len(table) - index], [len(rows)], [length]), cache, heads, slopes)
        for index, (rows, length) in enumerate(zip(qkv.split(counts), lengths, strict=True))
    ]
    assert torch.equal(attend(ops, qkv, make_step(table, counts, lengths), cache, heads, slopes), torch.cat(alone))


@pytest.mark.parametrize("size", [32, 96, 256])
@pytest.mark.parametrize("pattern", ["equal", "one channel", "tiny", "huge"])
def test_stored_vectors_of_any_size_neither_overflow_nor_vanish(make_ops, size, pattern):
    ops, heads, slots = make_ops(torch.float16), Heads(query=1, kv=1, size=size, group=1), integers(range(130))
    vector = {"one channel": torch.eye(size)[3], "tiny": torch.ones(size) / 1e3, "huge": -6e4 * torch.ones(size)}
    qkv = vector.get(pattern, torch.ones(size)).repeat(130, 3)
    qkv[1::2, size:] /= 2  # an overflow would favour the wrong keys
    cache, expected = ops.allocate_cache(130, heads), KvCache(torch.zeros(130, 2, size))
    ops.rope_store(qkv, None, slots, cache, heads, None)
    REFERENCE.rope_store(qkv, None, slots, expected, heads, None)
    step, scale = make_step(slots[None], [130], [130]), 4 / float(qkv[0, :size].square().sum())
    actual = attend(ops, qkv, step, cache, heads, scale=scale)
    assert_close(actual, attend(REFERENCE, qkv, step, expected, heads, scale=scale), 3e-3)


@pytest.mark.parametrize("column", [64, 128], ids=["key", "value"])
def test_a_stored_nan_is_not_hidden(make_ops, column):
    ops, heads, slots = make_ops(torch.float16), Heads(query=1, kv=1, size=64, group=1), integers(range(3))
    qkv, cache = torch.randn(3, 192), ops.allocate_cache(3, heads)
    qkv[1, column] = torch.nan
    ops.rope_store(qkv, None, slots, cache, heads, None)
    ops.attend(qkv[2:], make_step(slots[None], [1], [3]), cache, heads, Scores(0.1), out := torch.zeros(1, 64))
    assert out.isnan().any()
