import pytest
import torch

from benchmarks.gpu.synthetic import scattered_step
from tests.backends.ops.triton.comparing import activations, assert_matches, blank, widened
from tgi_backends.ops.interface import KV_DTYPES, HeadNorm, Heads, KvCache
from tgi_backends.ops.reference import read_cache, write_cache

GROUPED = Heads(query=8, kv=2, size=128, group=4)
UNGROUPED = Heads(query=2, kv=2, size=64, group=1)
UNEVEN = Heads(query=5, kv=3, size=80, group=3, offset=2)
# (new rows, cache length): decoding, then prompts that are fresh, that continue, and of a single row.
RAGGED = [(1, 1), (1, 64), (1, 203), (45, 45), (3, 131), (1, 9), (37, 150)]


def poisoned_cache(ops, slots, heads, kv_format):
    cache = ops.allocate_cache(slots + 1, heads, kv_format)
    cache.data.view(torch.uint8).fill_(255)
    if cache.scales is not None:
        cache.scales.fill_(torch.nan)
    return cache


def check_attention(ops, reference, heads, sequences, kv_format=None, alibi=False, window=None, first_slot=0):
    step = scattered_step(sequences, ops.device, first_slot)
    used = sum(length for _, length in sequences)
    cache = poisoned_cache(ops, first_slot + used, heads, kv_format)
    entries = torch.randn(used, 2 * heads.kv, heads.size, device=ops.device)
    write_cache(cache, first_slot + torch.arange(used, device=ops.device), entries)
    qkv = activations(ops, len(step.slots), (heads.query + 2 * heads.kv) * heads.size)
    slopes = 0.5 ** torch.arange(2.0, heads.query + 2, device=ops.device) if alibi else None
    out = blank(ops, len(qkv), heads.query * heads.size)
    expected = widened(out)
    reference.attend(qkv.float(), step, cache, heads, slopes, window, expected)

    ops.attend(qkv, step, cache, heads, slopes, window, out)

    assert_matches(out, expected)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (GROUPED, {}),
        (UNGROUPED, {"alibi": True}),
        (UNEVEN, {"alibi": True, "window": 70}),
        (UNGROUPED, {"window": 1}),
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


@pytest.mark.parametrize("sequences", [[(1, 2500)], [(1, 1100), (1, 512), (1, 513), (1, 2)]])
def test_long_sequences_are_split_and_merged(make_ops, reference, sequences):
    check_attention(make_ops(torch.float16), reference, Heads(query=2, kv=1, size=32, group=2), sequences, alibi=True)


def test_the_settings_of_a_small_card(make_ops, reference):
    from tgi_backends.ops.triton.launch import Gpu

    check_attention(make_ops(torch.float16, Gpu(0, 99 << 10)), reference, GROUPED, RAGGED)


def test_more_prompts_than_one_load_of_their_starts(make_ops, reference):
    check_attention(make_ops(torch.float16), reference, Heads(query=1, kv=1, size=16, group=1), [(2, 3)] * 131)


def test_slots_past_two_billion_elements(make_ops, reference):
    """The cache is 2 GiB of addresses, of which only the last pages are touched."""
    ops, heads = make_ops(torch.float16), Heads(query=1, kv=1, size=256, group=1)
    first_slot = 2**31 // (2 * heads.size)
    cache = ops.allocate_cache(first_slot + 5, heads, "fp8_e5m2")
    step = scattered_step([(1, 1), (3, 3)], ops.device, first_slot)
    qkv, out = activations(ops, 4, 3 * heads.size), blank(ops, 4, heads.size)
    expected = widened(out)

    ops.rope_store(qkv, None, step.slots, cache, heads, None)
    ops.attend(qkv, step, cache, heads, None, None, out)

    assert torch.equal(read_cache(cache, step.slots).flatten(1), qkv[:, heads.size :].to(cache.data.dtype).float())
    reference.attend(qkv.float(), step, cache, heads, None, None, expected)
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
    rows = 29
    slots = torch.randperm(40, dtype=torch.int32, device=ops.device)[:rows]
    qkv = activations(ops, rows, (heads.query + 2 * heads.kv) * heads.size)
    angles = torch.randn(rows, heads.size // 2, device=ops.device)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    norm = HeadNorm(*torch.randn(2, heads.size, device=ops.device), eps=0.1) if normed else None
    cache, expected_cache = (poisoned_cache(each, 40, heads, kv_format) for each in (ops, reference))
    expected = widened(qkv)
    reference.rope_store(expected, rotation, slots, expected_cache, heads, norm)

    ops.rope_store(qkv, rotation, slots, cache, heads, norm)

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
    ops.attend(activations(ops, 1, 768), scattered_step([(1, 1)], ops.device), cache, heads, None, None, out)
    assert torch.equal(out[0].float().cpu(), every)
