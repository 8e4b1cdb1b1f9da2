import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.nn import functional

from benchmarks.gpu.synthetic import scattered_step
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
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened
from tgi_backends.ops.interface import KV_DTYPES, HeadNorm, Heads, KvCache, Scores
from tgi_backends.ops.reference import read_cache, write_cache

GROUPED = Heads(query=8, kv=2, size=128, group=4)
UNGROUPED = Heads(query=2, kv=2, size=64, group=1)
SMALL = Heads(query=2, kv=1, size=32, group=2)
UNEVEN = Heads(query=5, kv=3, size=80, group=3, offset=2)
# (new rows, cache length): decoding, then prompts that are fresh, that continue, and of a single row.
RAGGED = [(1, 1), (1, 64), (1, 203), (45, 45), (3, 131), (1, 9), (37, 150)]


def poisoned_cache(ops, slots, heads, kv_format):
    cache = ops.allocate_cache(slots + 1, heads, kv_format)
    cache.data.view(torch.uint8).fill_(255)
    if cache.scales is not None:
        cache.scales.fill_(torch.nan)
    return cache


def padded(step, sequences):
    """As a captured step is: with empty sequences at its end, and nothing known about the others."""
    return replace(
        step,
        row_starts=torch.cat([step.row_starts, step.row_starts[-1:].repeat(sequences)]),
        cache_lengths=functional.pad(step.cache_lengths, (0, sequences)),
        table_rows=functional.pad(step.table_rows, (0, sequences)),
        decode_count=0,
        longest_query=4096,
    )


def check_attention(ops, reference, heads, sequences, kv_format=None, alibi=False, padding=0, sinks=False, **options):
    """`options` are fields of `Scores`, or a `pattern` of visible ranges, or the `reach` of a relative bias."""
    step = scattered_step(sequences, ops.device)
    rows, used = len(step.slots), sum(length for _, length in sequences)
    cache = poisoned_cache(ops, used, heads, kv_format)
    write_cache(cache, torch.arange(used, device=ops.device), torch.randn_like(cache.data[:used], dtype=torch.float32))
    for row, (new, length) in zip(step.table_rows, sequences, strict=True):  # what has left the window is a NaN
        step.slot_table[row, : max(length - new + 1 - (options.get("window") or length), 0)] = used
    options["relative_bias"] = random_bias(heads, options.pop("reach", None), ops.device)
    if pattern := options.pop("pattern", None):
        options["visible"] = visible_ranges(pattern, [*sequences, (padding, padding)], ops.device)
        hide_unseen(step, options["visible"][:rows], used)
    qkv = activations(ops, rows + padding, (heads.query + 2 * heads.kv) * heads.size)
    qkv[rows:] = torch.nan
    slopes = 0.5 ** torch.arange(2.0, heads.query + 2, device=ops.device) if alibi else None
    sinks = torch.tensor([7, -torch.inf, 2, 200, -1], device=ops.device)[: heads.query] if sinks else None
    scores = Scores(**{"scale": heads.size**-0.5, "slopes": slopes, "sinks": sinks} | options)
    out = blank(ops, len(qkv), heads.query * heads.size)
    expected = widened(out[:rows])
    reference.attend(qkv.float(), step, cache, heads, scores, expected)

    ops.attend(qkv, padded(step, padding) if padding else step, cache, heads, scores, out)

    assert_matches(out[:rows], expected)


def gpu_of(multiprocessors, shared_kib=227, capability=90):
    from tgi_backends.ops.triton.launch import Gpu

    return Gpu(multiprocessors, shared_kib << 10, capability)


def choose_last(ops, monkeypatch):
    """Returns the list that gets each launch's candidates and its way to make a trial."""
    offers = []

    def choose(shape, candidates, make_trial, rows):
        offers.append((candidates, make_trial))
        return candidates[-1]

    monkeypatch.setattr(ops.tuner, "choose", choose)
    return offers


@pytest.fixture
def flash_prompts(monkeypatch, device):
    """The rows of each prompt that torch's kernel gets. On the CPU, plain PyTorch stands in for that kernel."""
    from tgi_backends.ops.triton import attention

    def stand_in(out, query, key, value, row_starts, key_starts, most_rows, most_keys, scale, window_size, enable_gqa):
        for rows, keys in zip(pairwise(row_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
            q, k, v = (x[slice(*at)].float().transpose(0, 1) for x, at in [(query, rows), (key, keys), (value, keys)])
            assert q.shape[1] <= most_rows and k.shape[1] <= most_keys
            distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
            visible = (distance >= -window_size[1]) & ((distance <= window_size[0]) | (window_size[0] < 0))
            if q.numel():
                mixed = functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=enable_gqa)
                out[slice(*rows)] = mixed.transpose(0, 1)

    def recording(qkv, staging, *others, attend_staged=attention.attend_staged):
        served.extend(rows for rows in staging.row_starts.diff().tolist() if rows)
        attend_staged(qkv, staging, *others)

    served = []
    monkeypatch.setattr(attention, "attend_staged", recording)
    if device.type == "cpu":
        monkeypatch.setattr(attention, "flash_serves", lambda *_: True)
        monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", SimpleNamespace(varlen_attn_out=stand_in))
    elif not hasattr(pytest.importorskip("torch.nn.attention.varlen"), "varlen_attn_out"):
        pytest.skip("this torch cannot write flash attention's result in place")
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs sm_80")
    return served


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (GROUPED, {}),
        (UNGROUPED, {"alibi": True}),
        (UNEVEN, {"alibi": True, "window": 70}),
        (UNGROUPED, {"window": 1}),
        (SMALL, {"scale": 0.4, "soft_cap": 3, "alibi": True, "kv_format": "int8"}),
        (Heads(query=4, kv=2, size=24, group=3, offset=1), {"alibi": True, "kv_format": "int8"}),
        (UNGROUPED, {"kv_format": "fp8_e4m3fn"}),
        (UNGROUPED, {"kv_format": "fp8_e5m2", "window": 24}),
        (Heads(query=1, kv=1, size=256, group=1), {}),
        (Heads(query=20, kv=1, size=5, group=20), {}),
    ],
    ids=str,
)
def test_attention_on_ragged_lengths_and_scattered_slots(ops, reference, heads, options):
    check_attention(ops, reference, heads, RAGGED, **options)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (SMALL, {"chunk": 65}),
        (SMALL, {"temperature": TEMPERATURE, "soft_cap": 3, "sinks": True, "kv_format": "int8"}),
        (UNEVEN, {"sinks": True, "window": 20}),
    ],
    ids=["chunk", "temperature", "sinks"],
)
def test_chunks_sinks_and_a_temperature(make_ops, reference, heads, options):
    check_attention(make_ops(torch.float16, gpu_of(0)), reference, heads, [(1, 66), (3, 131), (37, 150)], **options)


@each_visibility
def test_visible_ranges_and_a_relative_bias(make_ops, reference, pattern, window, reach):
    ops, sequences = make_ops(torch.float16, gpu_of(0)), [(1, 1), (1, 131), (3, 70), (70, 150)]
    heads, padding = (UNEVEN, 0) if pattern == "everything" else (SMALL, 9)
    check_attention(ops, reference, heads, sequences, padding=padding, pattern=pattern, window=window, reach=reach)


@pytest.mark.parametrize("heads", PUBLISHED_HEADS, ids=str)
def test_the_heads_of_published_models(make_ops, reference, heads):
    prompt = 2 if heads.group > 32 else 17  # the shortest that the kernel for prompts takes
    check_attention(make_ops(torch.float16, gpu_of(0)), reference, heads, [(1, 40), (prompt, 20)])


@pytest.mark.parametrize("sequences", [[(1, 70), (4, 90), (40, 40), (1, 5)], [(1, 9)]])
def test_a_padded_step(make_ops, reference, sequences):
    check_attention(make_ops(torch.float16, gpu_of(0)), reference, SMALL, sequences, padding=600)


@pytest.mark.parametrize(
    ("sequences", "options", "fewest_splits"),
    [
        ([(1, 2500)], {"alibi": True}, 8),
        ([(1, 1100), (1, 128), (1, 129), (1, 2)], {}, 8),
        ([(5, 1281)], {"kv_format": "int8"}, 8),
        ([(12, 3000)], {"window": 500, "scale": 0.5, "soft_cap": 5}, 8),
        ([(1, 100), (70, 1700)], {"padding": 30}, 8),
        ([(20, 2000)], {"window": 1025, "alibi": True}, 3),
        ([(1, 1030), (2, 700)], {"chunk": 500, "sinks": True, "temperature": TEMPERATURE}, 8),
        ([(20, 2060)], {"chunk": 1025, "sinks": True}, 3),
        ([(1, 1030), (2, 700)], {"pattern": "after a memory", "reach": 300}, 8),
        ([(60, 2000)], {"pattern": "some memory"}, 3),
        ([(20, 2000)], {"pattern": "spans", "window": 1025}, 3),
        ([(1, 1030)], {"pattern": "nothing"}, 8),
    ],
    ids=[
        "decoding",
        "uneven decoding",
        "draft",
        "draft in a window",
        "last chunk",
        "prompt in a window",
        "sinks in chunks",
        "prompt across chunks",
        "relative bias",
        "memory",
        "span in a window",
        "empty range",
    ],
)
def test_few_rows_over_a_long_cache_are_split(make_ops, reference, sequences, options, fewest_splits):
    ops = make_ops(torch.float16, gpu_of(8))
    check_attention(ops, reference, SMALL, sequences, **options)
    queries = 128 if sequences[-1][0] > 16 else 16
    totals = ops.workspace.take("attention totals", torch.float32, 32, queries)
    assert totals[:, 0].count_nonzero() >= fewest_splits
    assert not ops.workspace.take("attention arrivals", torch.int32, 32).any(), "the next launch counts from zero"


@pytest.mark.parametrize("gpu", [(0, 99, 86), (3, 64, 75)], ids=["A10", "T4"])
def test_the_tiles_of_small_gpus(make_ops, reference, gpu):
    heads = Heads(query=2, kv=1, size=128, group=2)
    check_attention(make_ops(torch.float16, gpu_of(*gpu)), reference, heads, [(1, 300), (3, 40), (45, 70)])


def test_more_sequences_than_one_load_of_their_lengths(make_ops, reference, monkeypatch):
    from tgi_backends.ops.triton import attention_work

    if torch.cuda.is_available():
        sequences = [(2, 3), (20, 20), (1, 200)] * 200
    else:
        sequences = [(2, 3), (20, 20), (1, 200)] * 2
        monkeypatch.setattr(attention_work, "SEQUENCES_PER_LOAD", 4)
    check_attention(make_ops(torch.float16, gpu_of(512 if len(sequences) > 512 else 4)), reference, SMALL, sequences)


@pytest.mark.parametrize(
    ("sequences", "options", "served"),
    [
        ([(1, 50), (30, 30), (128, 200), (130, 130), (40, 40), (128, 128)], {}, [128, 130]),
        ([(128, 128)] * 5, {"window": 50, "kv_format": "int8", "scale": 0.3}, [128] * 4),
        ([(128, 650), (129, 300), (130, 400)], {}, [129]),
        ([(1, 50), (30, 30)], {}, []),
        ([(129, 300), (130, 400)], {"window": 50}, [129, 130]),
    ],
    ids=["a run of prompts", "too many prompts", "too many keys", "no long prompt", "only their windows"],
)
def test_torchs_kernel_takes_the_long_prompts_that_fit(
    make_ops, reference, flash_prompts, monkeypatch, sequences, options, served
):
    monkeypatch.setattr("tgi_backends.ops.triton.flash_prompts._STAGING_BYTES", 640 * 2 * 2 * 24 * 2)
    ops = make_ops(torch.float16, gpu_of(0))
    choose_last(ops, monkeypatch)
    check_attention(ops, reference, Heads(query=2, kv=2, size=24, group=1), sequences, padding=500, **options)
    assert flash_prompts == served


def test_torchs_kernel_is_not_offered_what_it_cannot_compute(monkeypatch):
    from tgi_backends.ops.triton import TritonOps, attention

    monkeypatch.setattr(attention, "paged_attention", MagicMock())
    monkeypatch.setattr(attention, "attend_staged", MagicMock())
    monkeypatch.setattr("torch.nn.attention.varlen", SimpleNamespace(varlen_attn_out=None), raising=False)
    ops, offers = TritonOps(torch.device("meta"), torch.float16, gpu_of(132)), {}

    def choose(shape, candidates, *_):
        offers[shape] = attention.FLASH in candidates
        return candidates[0]

    monkeypatch.setattr(ops.tuner, "choose", choose)
    step, cache = scattered_step([(600, 600)], ops.device), ops.allocate_cache(600, SMALL)
    qkv, out, slopes = blank(ops, 600, 128), blank(ops, 600, 64), torch.empty(2, device=ops.device)
    beyond = {"soft_cap": 50, "slopes": slopes, "chunk": 9, "sinks": slopes, "temperature": TEMPERATURE}
    beyond |= {"relative_bias": random_bias(SMALL, 3, ops.device), "visible": step.slots.new_empty(600, 2)}
    unserved = [Scores(0.1, **{name: option}) for name, option in beyond.items()]
    for scores in (Scores(0.1), Scores(0.2), Scores(0.1, window=9), *unserved):
        ops.attend(qkv, step, cache, SMALL, scores, out)
    # The first two share one shape, so that layers which differ only in their scale are tuned once.
    assert [has_flash for shape, has_flash in offers.items() if "prompt" in shape] == [True] * 2 + [False] * 7


@pytest.mark.slow
@pytest.mark.parametrize("padding", [0, 500])
def test_every_candidate_passes_its_trial(make_ops, reference, flash_prompts, monkeypatch, padding):
    ops = make_ops(torch.float16)
    offers = choose_last(ops, monkeypatch)
    check_attention(ops, reference, SMALL, [(1, 5), (30, 30)], kv_format="int8", padding=padding)
    assert [len(candidates) for candidates, _ in offers] == [2, 3 if padding else 2]
    for candidates, make_trial in offers[-1:] if padding else offers:  # the one left out is slow to interpret
        trial = make_trial()
        for name in candidates:
            result = trial.run(name)
            assert_matches(result, trial.expected)
            result.fill_(torch.nan)
    assert flash_prompts == ([512, 448] if padding else [])


@pytest.mark.slow
def test_a_trial_has_ranges_of_its_own(make_ops, reference, monkeypatch):
    ops = make_ops(torch.float16)
    offers = choose_last(ops, monkeypatch)
    check_attention(ops, reference, SMALL, [(1, 5)], pattern="a memory", reach=3)
    [(candidates, make_trial)] = offers
    trial = make_trial()
    assert_matches(trial.run(candidates[0]), trial.expected)


def test_slots_past_two_billion_elements(make_ops, reference):
    """The cache is 2 GiB of addresses, of which only the last pages are touched."""
    ops, heads = make_ops(torch.float16), Heads(query=1, kv=1, size=256, group=1)
    first_slot = 2**31 // (2 * heads.size)
    cache = ops.allocate_cache(first_slot + 5, heads, "fp8_e5m2")
    step = scattered_step([(1, 1), (3, 3)], ops.device, first_slot)
    qkv, out = activations(ops, 4, 3 * heads.size), blank(ops, 4, heads.size)
    expected = widened(out)

    ops.rope_store(qkv, None, step.slots, cache, heads, None)
    ops.attend(qkv, step, cache, heads, Scores(1 / 16), out)

    assert torch.equal(read_cache(cache, step.slots).flatten(1), qkv[:, heads.size :].to(cache.data.dtype).float())
    reference.attend(qkv.float(), step, cache, heads, Scores(1 / 16), expected)
    assert_matches(out, expected)


@pytest.mark.parametrize(
    ("heads", "rotated", "normed", "kv_format"),
    [
        (GROUPED, True, False, None),
        (UNEVEN, True, True, None),
        (UNEVEN, True, False, "int8"),
        (Heads(query=2, kv=2, size=5, group=1), False, False, "int8"),
    ],
    ids=str,
)
def test_rope_store(ops, reference, heads, rotated, normed, kv_format):
    norm = HeadNorm(*torch.randn(2, heads.size, device=ops.device), eps=0.1) if normed else None
    check_rope_store(ops, reference, heads, heads.size * rotated, False, norm, kv_format)


@each_rotation
def test_other_rotations_and_head_norms(ops, reference, rotated, interleaved, norm):
    check_rope_store(ops, reference, UNEVEN, rotated, interleaved, norm and random_head_norm(UNEVEN, *norm, ops.device))


def check_rope_store(ops, reference, heads, rotated, interleaved, norm, kv_format=None):
    rows = 29
    slots = torch.randperm(40, dtype=torch.int32, device=ops.device)[:rows]
    qkv = activations(ops, rows, (heads.query + 2 * heads.kv) * heads.size)
    angles = torch.randn(rows, rotated // 2, device=ops.device)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    cache, expected_cache = (poisoned_cache(each, 40, heads, kv_format) for each in (ops, reference))
    expected = widened(qkv)
    reference.rope_store(expected, rotation, slots, expected_cache, heads, norm, interleaved)

    ops.rope_store(qkv, rotation, slots, cache, heads, norm, interleaved)

    assert_matches(qkv, expected)
    everywhere = torch.arange(41, device=ops.device)
    stored, expected_stored = read_cache(cache, everywhere), read_cache(expected_cache, everywhere)
    assert torch.equal(stored.isnan(), expected_stored.isnan())
    # A value half way between two int8 codes may take either.
    assert_matches(stored[slots], expected_stored[slots], torch.bfloat16 if kv_format else ops.dtype)


@pytest.mark.parametrize("kv_format", ["fp8_e4m3fn", "fp8_e5m2"])
def test_every_float16_is_rounded_to_8_bits_as_torch_does_it(make_ops, kv_format):
    ops, heads = make_ops(torch.float16), Heads(query=1, kv=1, size=256, group=1)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num(0).view(-1, 2, heads.size)
    qkv = torch.cat([every[:, :1], every], dim=1).flatten(1).to(ops.device)
    cache = ops.allocate_cache(len(qkv), heads, kv_format)

    ops.rope_store(qkv, None, torch.arange(len(qkv), dtype=torch.int32, device=ops.device), cache, heads, None)

    largest = torch.finfo(KV_DTYPES[kv_format]).max
    expected = every.float().clamp(-largest, largest).to(KV_DTYPES[kv_format])
    assert torch.equal(cache.data.view(torch.uint8).cpu(), expected.view(torch.uint8))


@pytest.mark.parametrize("kv_format", ["fp8_e4m3fn", "fp8_e5m2"])
def test_every_8_bit_float_is_read_back_exactly(ops, kv_format):
    heads = Heads(query=1, kv=1, size=256, group=1)
    every = torch.arange(256).to(torch.uint8).view(KV_DTYPES[kv_format]).float().nan_to_num(0, 0, 0)
    cache = KvCache(torch.stack([torch.zeros(256), every])[None].to(KV_DTYPES[kv_format]).to(ops.device))
    out = blank(ops, 1, 256)
    ops.attend(activations(ops, 1, 768), scattered_step([(1, 1)], ops.device), cache, heads, Scores(1 / 16), out)
    assert torch.equal(out[0].float().cpu(), every)
