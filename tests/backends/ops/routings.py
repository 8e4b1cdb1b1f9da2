"""The ways of routing that every implementation of `mix_experts` is tested with."""

from dataclasses import replace

import pytest
import torch

from tgi_backends.ops.interface import ExpertBiases, Routing
from tgi_backends.specs.model import ClampedSwiglu

CLAMP = ClampedSwiglu(alpha=1.702, limit=0.75)  # low enough for inputs of size 1 to reach
# The number of experts, whether there is a correction, and the rest.
_ROUTINGS = {
    "softmax": (6, False, Routing(2, scale=1.5)),
    "corrected softmax": (6, True, Routing(3, normalise=True)),
    "DeepSeek V2": (30, False, Routing(6, groups=6, groups_kept=3, scale=16)),
    "DeepSeek V3": (256, True, Routing(8, "sigmoid", groups=8, groups_kept=4, normalise=True, scale=2.5)),
    "corrected groups of three": (15, True, Routing(4, "sigmoid", groups=5, groups_kept=2)),
    "Llama 4": (5, False, Routing(1, "sigmoid", scales_inputs=True)),
    "two scaled inputs": (5, False, Routing(2, scales_inputs=True)),
    "PhiMoE": (13, False, Routing(2, "sparsemixer", jitter=0.2)),
}
each_routing = pytest.mark.parametrize("name", _ROUTINGS)


def routing_named(name, device=None):
    """The number of experts, and how they are picked."""
    count, corrected, routing = _ROUTINGS[name]
    return count, replace(routing, correction=torch.randn(count, device=device) / 4 - 0.5 if corrected else None)


def random_logits(rows, count, device=None):
    """With gaps between the rows. In the first a sigmoid is 1 for many, and in the second all are negative."""
    logits = torch.randn(rows, count + 1, device=device)[:, :count]
    logits[0], logits[1:2] = 20 + 2 * logits[0], logits[1:2] - 5
    return logits


def random_biases(count, hidden, inner, device=None):
    return ExpertBiases(*(torch.randn(count, width, device=device) / 2 for width in (inner, inner, hidden)))
