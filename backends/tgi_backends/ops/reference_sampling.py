"""TGI's filters and the random draw, by sorting. Each filter keeps every token that ties with its last one."""

import torch
from torch import Tensor

from tgi_backends.ops.interface import SamplingTensors

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
    ranked = logits
    if params.any_sampled:
        temperature, top_k, top_p, typical_p, min_p = params.settings[:, :, None].unbind(1)
        sampled = temperature > 0
        # With the best logit at zero, no temperature can overflow.
        scores = (logits - logits.amax(-1, keepdim=True)) / torch.where(sampled, temperature, 1)
        scores = _keep_top_k(scores, top_k)
        scores = _keep_mass(scores, -scores, top_p)
        scores = scores.masked_fill(scores < min_p.log(), -torch.inf)
        scores = _keep_mass(scores, _distance_from_entropy(scores), typical_p)
        logits.copy_(torch.where(sampled, scores, logits))
        noise = exponential_noise(params.noise_keys, logits.shape[1])
        ranked = torch.where(sampled, logits - noise.log(), logits)
    chosen = ranked.argmax(-1)
    token_ids.copy_(chosen)
    logprobs.copy_(logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0])


def exponential_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """One Exponential(1) draw per row and token that depends on the row's two keys and the token's id alone."""
    first, second = (keys.long() & _WORD)[:, :, None].unbind(1)
    bits = _scramble((_scramble(torch.arange(vocab_size, device=keys.device) ^ first) + second) & _WORD)
    # The smallest draws win, and floats are finest near zero.
    uniform = ((bits >> 1).float() + 0.5) * 2.0**-31
    return -torch.log1p(-uniform.clamp_max(1 - 2.0**-24))


def _scramble(bits: Tensor) -> Tensor:
    """A bijection of 32-bit words in which each input bit flips half of the output's."""
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _WORD
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _WORD
    return bits ^ (bits >> 15)


def _keep_top_k(scores: Tensor, top_k: Tensor) -> Tensor:
    count = torch.where(top_k > 0, top_k, torch.inf).clamp_max(scores.shape[1]).long()
    lowest = scores.sort(descending=True).values.gather(1, count - 1)
    return scores.masked_fill(scores < lowest, -torch.inf)


def _keep_mass(scores: Tensor, cost: Tensor, mass: Tensor) -> Tensor:
    """Keep the cheapest tokens, up to the one at which their probability reaches `mass`."""
    sorted_cost, order = cost.sort()
    reached = scores.softmax(-1).gather(1, order).cumsum(-1)
    last = (reached < mass).sum(-1, keepdim=True).clamp_max(scores.shape[1] - 1)
    return scores.masked_fill((cost > sorted_cost.gather(1, last)) & (mass < 1), -torch.inf)


def _distance_from_entropy(scores: Tensor) -> Tensor:
    logprobs = scores.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).nansum(-1, keepdim=True)
    return (-logprobs - entropy).abs()
