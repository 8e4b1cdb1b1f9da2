"""Activation Beacon: its config, the choice of ratio, and the size of the cache.

The functions that take a `ModelConfig` also serve models without Beacon, whose ratio is always 0.
"""

import re

from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import BeaconConfig, ModelConfig

_LATER_KEYS = ("beacon_pos", "beacon_attend_prev", "beacon_sink_size")
# These make answers depend on earlier requests, so they are served as the authors evaluate: `adapt-1024`.
_TRAINING_MIXES = ("step-random", "instance-random", "mix-random", "sequence")
_DEFAULT_HEADROOM = 1024


def read_beacon(settings: Settings, config: ModelConfig) -> BeaconConfig:
    for key in filter(settings.has, _LATER_KEYS):
        settings.refuse(key, "it marks a later variant of Activation Beacon; only the first release is supported")
    if settings.has("retrieval_method"):
        settings.refuse("retrieval_method", "retrieval is not supported, so set it to null")
    if config.rope and config.rope.scaling in ("dynamic", "longrope"):
        key = settings.first_of("rope_scaling", "rope_parameters")
        settings.refuse(key, "Activation Beacon needs a rotation that does not change with the length")
    window = settings.integer("beacon_window", most=config.max_positions)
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
    return BeaconConfig(
        window=window,
        ratios=tuple(ratios),
        headroom=int(adaptive[1]) if adaptive else _DEFAULT_HEADROOM,
        attention=attention,
        attend_previous=settings.flag("beacon_attend_previous", True),
        twins=twins,
    )


def choose_ratio(config: ModelConfig, prompt_length: int) -> int:
    """The mildest ratio that holds the prompt and the headroom, or else the strongest."""
    beacon = config.beacon
    if beacon is None:
        return 0
    needed = max(prompt_length, beacon.window) + beacon.headroom
    return next((ratio for ratio in beacon.ratios if _capacity(config, ratio) >= needed), beacon.ratios[-1])


def cache_entries(config: ModelConfig, tokens: int, ratio: int) -> int:
    """The entries left after `tokens` tokens, once every full window is compressed."""
    if config.beacon is None or ratio == 0:
        return tokens
    windows, raw = divmod(tokens, config.beacon.window)
    return windows * (config.beacon.window // ratio) + raw


def peak_entries(config: ModelConfig, tokens: int, ratio: int) -> int:
    """The most entries held on the way to `tokens` tokens. A window's beacons count while it is being compressed."""
    if config.beacon is None or ratio == 0 or tokens < config.beacon.window:
        return tokens
    window = config.beacon.window
    return tokens // window * (window // ratio) + window


def longest_sequence(config: ModelConfig) -> int:
    """The most tokens that stay within the model's positions."""
    return _capacity(config, config.beacon.ratios[-1] if config.beacon else 0)


def entries_for_prompts(config: ModelConfig, tokens: int) -> int:
    """The most entries that any prompt of up to `tokens` tokens needs. A shorter one may be compressed less."""
    chosen = choose_ratio(config, tokens)
    milder = [ratio for ratio in config.beacon.ratios if ratio < chosen] if config.beacon else []
    peaks = [peak_entries(config, min(tokens, _capacity(config, ratio)), ratio) for ratio in milder]
    return max([peak_entries(config, tokens, chosen), *peaks])


def _capacity(config: ModelConfig, ratio: int) -> int:
    if config.beacon is None or ratio == 0:
        return config.max_positions
    return (config.max_positions - config.beacon.window) * ratio + config.beacon.window
