"""Every spelling of rotary positions and their scaling, brought to one form."""

import math
from dataclasses import replace

from tgi_backends.common.errors import Inexpressible, LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.positions import Positions, Rope

_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "su")
_ORIGINAL = "original_max_position_embeddings"


def read_rope(settings: Settings, dims: int, positions: int) -> tuple[Rope, int]:
    """Return the rotation, and the longest sequence that it serves."""
    newer = settings.section("rope_parameters")
    older = settings.section("rope_scaling")
    given = older if older.values else newer
    for key, value in given.values.items():
        if isinstance(value, dict):
            given.refuse(key, "only models with one rotation for all layers are supported", Inexpressible)
    theta_place = next((place for place in (given, newer) if place.has("rope_theta")), settings)
    rope = Rope(theta=theta_place.number("rope_theta", Rope.theta, above=1))

    kind = given.choice(given.first_of("rope_type", "type"), _SCALINGS)
    if kind is None and given.number("factor", 1.0) != 1.0:
        given.refuse("rope_type", f"set it to one of {', '.join(_SCALINGS)}")
    if kind in (None, "default"):
        return rope, positions
    if kind == "dynamic":
        rope = replace(rope, scaling="dynamic", factor=given.number("factor"), original_positions=positions)
        return rope, _stretched(rope, positions)

    rope = replace(rope, original_positions=settings.integer(_ORIGINAL, given.integer(_ORIGINAL, positions)))
    if kind == "linear":
        rope = replace(rope, scaling="linear", factor=given.number("factor"))
        # Without the original length, nothing tells whether `positions` is already stretched.
        return rope, _stretched(rope, positions) if given.has(_ORIGINAL) else positions
    if kind == "llama3":
        low = given.number("low_freq_factor", rope.low_freq_factor)
        high = given.number("high_freq_factor", rope.high_freq_factor)
        if high < low:
            given.refuse("high_freq_factor", "it must be at least low_freq_factor")
        factor = given.number("factor")
        return replace(rope, scaling="llama3", factor=factor, low_freq_factor=low, high_freq_factor=high), positions

    rope = replace(rope, factor=given.number("factor", positions / rope.original_positions))
    if kind == "yarn" and not given.has("short_factor"):  # the first Phi-3 called longrope so
        return _yarn(given, rope), _stretched(rope, positions)
    return _longrope(given, rope, dims), positions


def override_rope(spec: ModelSpec, kvargs: Kvargs) -> ModelSpec:
    """Apply --rope-scaling and --rope-factor, which replace the checkpoint's own scaling."""
    if kvargs.rope_scaling is None and kvargs.rope_factor is None:
        return spec
    if not spec.ropes or spec.cache_policy.compresses_from:
        raise LoadError("--rope-scaling and --rope-factor need a model with RoPE and a plain KV cache. Leave them out.")

    # These scalings of the checkpoint's know the length from before they stretched it.
    kept = ("dynamic", "yarn") if kvargs.rope_scaling == "yarn" else ("dynamic",)

    def scaled(own: Rope) -> Rope:
        rope = Rope(
            theta=own.theta,
            scaling=kvargs.rope_scaling or "linear",
            factor=kvargs.rope_factor or 1.0,
            original_positions=own.original_positions if own.scaling in kept else spec.max_positions,
            dims=own.dims,
            interleaved=own.interleaved,
            sections=own.sections,
        )
        return _yarn(Settings({}, "--rope-scaling"), rope) if rope.scaling == "yarn" else rope

    ropes: dict[Positions, Rope] = {own: scaled(own) for own in spec.ropes}
    longest = max(_stretched(rope, rope.original_positions) for rope in ropes.values())
    spec = spec.map_layers(lambda layer: layer.with_attention(positions=ropes.get(layer.attention.positions)))
    return replace(spec, max_positions=longest)


def _stretched(rope: Rope, positions: int) -> int:
    return max(positions, int(rope.original_positions * rope.factor))


def _yarn(given: Settings, rope: Rope) -> Rope:
    def magnitude(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(rope.factor, 1.0))

    above, below = (given.number(key, 0.0, above=-1) for key in ("mscale", "mscale_all_dim"))
    implied = magnitude(above) / magnitude(below) if above and below else magnitude(1.0)
    return replace(
        rope,
        scaling="yarn",
        attention_factor=given.number("attention_factor", implied),
        beta_fast=given.number("beta_fast", rope.beta_fast),
        beta_slow=given.number("beta_slow", rope.beta_slow),
        truncate=given.flag("truncate", rope.truncate),
    )


def _longrope(given: Settings, rope: Rope, dims: int) -> Rope:
    for key in ("short_factor", "long_factor"):
        if len(given.numbers(key)) != dims // 2 or 0 in given.numbers(key):
            given.refuse(key, f"set it to {dims // 2} positive numbers, one for each frequency")
    implied = math.sqrt(1 + math.log(max(rope.factor, 1.0)) / math.log(max(rope.original_positions, 2)))
    return replace(
        rope,
        scaling="longrope",
        attention_factor=given.number("attention_factor", implied),
        divisors=given.numbers("short_factor"),
        long_divisors=given.numbers("long_factor"),
    )
