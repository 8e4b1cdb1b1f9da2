"""Short prompts that tell whether a way of running a transformers model gives the model's own logits."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_backends.models.inputs import Capacity
from tgi_backends.models.plan import StepPlan
from tgi_backends.models.runner import Runner
from tgi_backends.models.transformers_backend.network import TransformersNetwork

# A mistake shows in every probe. Rounding that picks another expert does so only now and then.
_PROBES, _PROMPTS, _LENGTH = 3, 2, 6
# The tolerance is a multiple of what rounding costs this model in its dtype, within these limits.
_MARGIN, _TIGHTEST, _LOOSEST = 2, 1e-3, 0.15


class Probes(NamedTuple):
    prompts: list[list[list[int]]]  # by probe
    logits: list[Tensor]  # of each prompt's last two tokens, computed alone and whole
    tolerance: float


def make_probes(model: Any, vocab_size: int, device: torch.device) -> Probes:
    """Call it before the model's attention is replaced."""
    generator = torch.Generator().manual_seed(0)

    def last_logits(prompts: Tensor) -> Tensor:
        return torch.cat([model(row[None].to(device), use_cache=False).logits[0, -2:, :vocab_size] for row in prompts])

    def nudge(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        """A change in the last bit, after which every layer rounds differently."""
        signs = torch.randint(-1, 2, output.shape, generator=generator).to(output.device)
        return output + output * signs * torch.finfo(output.dtype).eps

    prompts = torch.randint(vocab_size, (_PROBES, _PROMPTS, _LENGTH), generator=generator)
    logits = [last_logits(each) for each in prompts]
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(nudge))
        rounding = max(_relative_error(last_logits(prompts[0]), logits[0]), torch.finfo(model.dtype).eps)
    return Probes(prompts.tolist(), logits, min(max(_MARGIN * rounding, _TIGHTEST), _LOOSEST))


def check_network(network: TransformersNetwork, probes: Probes) -> None:
    for prompts, expected in zip(probes.prompts, probes.logits, strict=True):
        error = _relative_error(_run_batched(network, prompts), expected)
        if error < probes.tolerance:
            return
    raise ValueError(f"its logits differ from run to run by {error:.1%}, and rounding explains {probes.tolerance:.1%}.")


def _run_batched(network: TransformersNetwork, prompts: list[list[int]]) -> Tensor:
    """All but the prompts' last tokens in one step, and then those."""
    slots = len(prompts) * _LENGTH
    runner = Runner(network, Capacity(slots, len(prompts), _LENGTH, slots, len(prompts)), None, buckets=None)
    steps = []
    for part in (slice(0, _LENGTH - 1), slice(_LENGTH - 1, _LENGTH)):
        plan = StepPlan()
        for row, prompt in enumerate(prompts):
            plan.add(row, prompt[part], part.start, range(row, slots, len(prompts))[part], _LENGTH - 1, outputs=1)
        steps.append(runner.run(plan).clone())
    return torch.stack(steps, dim=1).flatten(0, 1)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (found, expected))
    return float((found - expected).norm() / expected.norm())
