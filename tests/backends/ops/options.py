"""The options that every implementation of the ops is tested with."""

import pytest
import torch

from tgi_backends.ops.interface import Norm
from tgi_backends.ops.reference import ACTIVATIONS

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
each_norm = pytest.mark.parametrize(
    ("centred", "biased"),
    [(False, False), (False, True), (True, False), (True, True)],
    ids=["RMSNorm", "biased RMSNorm", "unbiased LayerNorm", "LayerNorm"],
)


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


def check_soft_cap_is_accurate(ops):
    """Relative to each value, or a large cap would spoil the small ones."""
    x = (32 * sweep()).to(ops.device)
    expected = 32 * (x.double() / 32).tanh()
    ops.scale(x, 1, 32)
    torch.testing.assert_close(x.double(), expected, rtol=1e-6, atol=0, equal_nan=True)
