"""The options that every implementation of the ops is tested with."""

import pytest
import torch

from tgi_backends.ops.interface import HeadNorm, Heads, Norm
from tgi_backends.ops.reference import ACTIVATIONS
from tgi_backends.specs.model import Temperature

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
each_norm = pytest.mark.parametrize(
    ("centred", "biased"),
    [(False, False), (False, True), (True, False), (True, True)],
    ids=["RMSNorm", "biased RMSNorm", "unbiased LayerNorm", "LayerNorm"],
)
# Rotated channels (0 is no rotation), `interleaved`, and the arguments of `random_head_norm`.
each_rotation = pytest.mark.parametrize(
    ("rotated", "interleaved", "norm"),
    [
        (2, False, None),
        (18, True, None),
        (20, False, (True, False)),
        (22, True, (True, True)),
        (0, False, (False, True)),
    ],
    ids=["one pair", "some neighbours", "LayerNorm", "LayerNorm of each head", "RMSNorm of each head"],
)
TEMPERATURE = Temperature(period=20, rate=0.3)
# Of Falcon-7B, StarCoder, Phi-2, Phi-3, MPT-30B and Gemma, the last four with fewer heads.
PUBLISHED_HEADS = [
    Heads(query=71, kv=1, size=64, group=71),
    Heads(query=48, kv=1, size=128, group=48),
    *(Heads(query=2, kv=1, size=size, group=2) for size in (80, 96, 112, 256)),
]

# A pattern of `visible_ranges`, a window, and the reach of a relative bias.
each_visibility = pytest.mark.parametrize(
    ("pattern", "window", "reach"),
    [
        ("spans", None, None),
        ("spans", 9, None),
        ("everything", None, 100),
        ("after a memory", None, 7),
        ("a memory", None, None),
        ("some memory", None, None),
        ("some memory", 9, None),
        ("nothing", None, None),
        (None, 70, 20),
    ],
)


def visible_ranges(pattern, sequences, device=None):
    """For sequences of so many new tokens and such a cache length. Like a step's, they are columns of a wider table."""

    def seen(position, first, length):
        span = (position - first) // 20
        return {
            "spans": (0, position + 1 if span % 2 else min(first + 20 * span + 20, length)),
            "everything": (0, length),
            "after a memory": (first // 2, position + 1),
            "a memory": (0, first // 2),
            "some memory": [(first // 2, first), (first // 2, first // 2), (first // 4, first // 2)][span % 3],
            "nothing": (first, first),
        }[pattern]

    rows = [(0, *seen(at, end - new, end), 0) for new, end in sequences for at in range(end - new, end)]
    return torch.tensor(rows, dtype=torch.int32, device=device)[:, 1:3]


def hide_unseen(step, visible, slot):
    """Point the positions before and after all that a sequence's tokens see at `slot`."""
    for row, ranges in zip(step.table_rows, visible.split(step.row_starts.diff().tolist()), strict=True):
        step.slot_table[row, : ranges.min()] = step.slot_table[row, ranges.max() :] = slot


def random_bias(heads, reach, device=None):
    return reach and 2 * torch.randn(heads.query, 2 * reach + 1, device=device)


def random_head_norm(heads, centred, per_head, device=None):
    query, key = (torch.randn(count, heads.size, device=device) for count in (heads.query, heads.kv))
    return HeadNorm(query, key, 0.1, centred) if per_head else HeadNorm(query[0], key[0], 0.1, centred)


def random_norm(width, centred, biased, device=None):
    weight, bias = torch.randn(2, width, device=device)
    return Norm(weight, 0.1, bias if biased else None, centred)


def sweep():
    """One row of zero, a NaN, and both signs of every magnitude from tiny to far past where exp overflows."""
    magnitudes = torch.cat([torch.linspace(0, 12, 1500), torch.logspace(-12, 4, 500)])
    return torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])])[None]


def check_activation_is_accurate(ops, activation):
    x = sweep()
    out = torch.empty_like(x, device=ops.device)
    ops.activate(x.to(ops.device), activation, out)
    expected = ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


def check_clip_is_exact(ops):
    x = sweep().to(ops.device)
    expected = (2 * x).clamp(-8, 8)
    ops.scale(x, 2, clip=8)
    torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True)


def check_soft_cap_is_accurate(ops):
    """Relative to each value, or a large cap would spoil the small ones."""
    x = (32 * sweep()).to(ops.device)
    expected = 32 * (x.double() / 32).tanh()
    ops.scale(x, 1, 32)
    torch.testing.assert_close(x.double(), expected, rtol=1e-6, atol=0, equal_nan=True)
