"""Which experts each token goes to, in plain PyTorch."""

import torch
from torch import Tensor

from tgi_backends.ops.interface import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of each token's experts, both `[tokens, top_k]`."""
    if routing.scoring == "sparsemixer":
        return _sparsemixer(logits, routing)
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    # Logits rank as their scores do, but do not tie where a sigmoid saturates.
    ranks = logits if routing.correction is None else scores + routing.correction
    if routing.groups_kept < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        merits = grouped.topk(1 if routing.correction is None else 2).values.sum(-1)
        dropped = merits.topk(routing.groups - routing.groups_kept, largest=False).indices
        ranks = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    picked = ranks.topk(routing.top_k).indices
    weights = scores.gather(1, picked)
    if routing.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.scale, picked


def _sparsemixer(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    ranked, experts = logits.sort(descending=True)
    weights = []
    for turn in range(routing.top_k):
        best, left = ranked[:, turn, None], ranked[:, turn:]
        is_far = (best - left) / left.abs().maximum(best) > 2 * routing.jitter
        weights.append(left.masked_fill(is_far, -torch.inf).softmax(-1)[:, 0])
    return torch.stack(weights, dim=1), experts[:, : routing.top_k]
