"""Activation Beacon: a cache policy that replaces each full window of tokens by a few summary tokens, its beacons."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from tgi_backends.common.settings import Settings
from tgi_backends.specs.cache import CachePolicy, CompressionRate, peak_cache_length
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.weights import Weights, WeightSpec

_LATER_KEYS = ("beacon_pos", "beacon_attend_prev", "beacon_sink_size")
# Values of `beacon_ratio_mix` that would make an answer depend on chance or on earlier requests. They are served as
# `adapt-1024`, which the authors evaluate with.
_TRAINING_MIXES = ("step-random", "instance-random", "mix-random", "sequence")
_DEFAULT_HEADROOM = 1024


@dataclass(frozen=True)
class BeaconPolicy(CachePolicy):
    positions: int  # the model's, which the compressed cache must stay within
    window: int
    ratios: tuple[int, ...]  # of tokens to beacons, ascending; 0 keeps a window as it is
    headroom: int  # tokens of output that the choice of ratio allows for
    attention: Literal["step-expansion", "segmentation", "full-coverage"]
    attend_previous: bool
    twins: frozenset[str]  # the projections that beacons have their own of: "q", "k", "v", "o", "mlp"

    @property
    def compresses_from(self) -> int:
        return self.window

    def ratio(self, prompt_length: int) -> int:
        """The lowest ratio at which the prompt and the headroom fit the model's positions, or else the highest."""
        needed = max(prompt_length, self.window) + self.headroom
        return next((ratio for ratio in self.ratios if self._capacity(ratio) >= needed), self.ratios[-1])

    def rate(self, prompt_length: int) -> CompressionRate | None:
        return self._rate(self.ratio(prompt_length))

    def longest_sequence(self, positions: int) -> int:
        return self._capacity(self.ratios[-1])

    def slots_for_prompts(self, tokens: int) -> int:
        """A shorter prompt may be compressed less, and so need more slots."""
        chosen = self.ratio(tokens)
        milder = {ratio: min(tokens, self._capacity(ratio)) for ratio in self.ratios if ratio < chosen}
        return max(peak_cache_length(most, self._rate(ratio)) for ratio, most in (milder | {chosen: tokens}).items())

    def own_weights(self, model: Weights) -> Weights:
        projections = self.twins | {"up", "down"} if "mlp" in self.twins else self.twins
        embedding = model["embed"]
        weights = {"beacon.embed": WeightSpec(embedding.name.replace("embed", "beacon_embed"), (1, embedding.shape[1]))}
        for role, spec in model.items():
            if (part := re.fullmatch(r"(layers\.\d+)\.((\w+)(\.bias)?)", role)) and part[3] in projections:
                name = re.sub(r"(\w+_proj)", r"beacon_\1", spec.name)
                weights[f"{part[1]}.beacon.{part[2]}"] = replace(spec, name=name)
        return weights

    def _rate(self, ratio: int) -> CompressionRate | None:
        return CompressionRate(self.window, self.window // ratio) if ratio else None

    def _capacity(self, ratio: int) -> int:
        return (self.positions - self.window) * ratio + self.window if ratio else self.positions


def read_beacon(settings: Settings, spec: ModelSpec) -> BeaconPolicy:
    for key in filter(settings.has, _LATER_KEYS):
        settings.refuse(key, "it marks a later variant of Activation Beacon; only the first release is supported")
    if settings.has("retrieval_method"):
        settings.refuse("retrieval_method", "retrieval is not supported, so set it to null")
    if spec.stable_length < math.inf:
        key = settings.first_of("rope_scaling", "rope_parameters")
        settings.refuse(key, "Activation Beacon needs a rotation that does not change with the length")
    window = settings.integer("beacon_window", most=spec.max_positions)
    if set(settings.integers("beacon_stride")) - {window}:
        settings.refuse("beacon_stride", f"only a stride of one whole window is supported, so set it to [{window}]")

    attention = settings.choice("beacon_attn", ("step-expansion", "segmentation", "full-coverage"), "step-expansion")
    ratios = sorted(
        ratio
        for ratio in set(settings.integers("beacon_ratio") or (8,))
        if ratio <= window and (ratio == 0 or window % ratio == 0 or attention == "full-coverage")
    )
    if not ratios:
        settings.refuse("beacon_ratio", f"list at least one ratio that divides the window of {window}")
    mix = settings.word("beacon_ratio_mix", _TRAINING_MIXES[0])
    adaptive = re.fullmatch(r"adapt-(\d{1,9})", mix)
    if not adaptive and mix not in _TRAINING_MIXES and len(ratios) > 1:
        settings.refuse("beacon_ratio_mix", f"set it to adapt-N, such as adapt-{_DEFAULT_HEADROOM}")
    twins = frozenset(map(str, settings.items("beacon_param") if settings.has("beacon_param") else "qkvo"))
    if not twins <= {"q", "k", "v", "o", "mlp"}:
        settings.refuse("beacon_param", "it may list only q, k, v, o and mlp")
    return BeaconPolicy(
        positions=spec.max_positions,
        window=window,
        ratios=tuple(ratios),
        headroom=int(adaptive[1]) if adaptive else _DEFAULT_HEADROOM,
        attention=attention,
        attend_previous=settings.flag("beacon_attend_previous", True),
        twins=twins,
    )
