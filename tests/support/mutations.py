"""Dropping one option, named as "AttentionSpec.clip", from a checkpoint's spec."""

from dataclasses import MISSING, fields, is_dataclass, replace

from tgi_backends.specs.roles import end_weights, layer_weights

NOT_DROPPED = {
    *("ModelSpec.stored_dtype", "ModelSpec.overflows_float16", "ModelSpec.variant"),  # no part of the arithmetic
    "ModelSpec.unused_layers",
    # Without these a model has other tensors, so no checkpoint would load.
    *("AttentionSpec.latent", "AttentionSpec.qk_norm_over", "LayerSpec.norms_at", "LayerSpec.one_norm"),
    *("MlpSpec.gated", "ModelSpec.tied_head", "MoeSpec.shared_is_gated", "NormSpec.weighted"),
}


def options_of(spec):
    """Every field in it that differs from its default."""
    if type(spec) is tuple:
        for part in spec:
            yield from options_of(part)
    for field in fields(spec) if is_dataclass(spec) else ():
        value = getattr(spec, field.name)
        if field.default is not MISSING and value != field.default:
            yield f"{type(spec).__name__}.{field.name}"
        yield from options_of(value)


def without_option(checkpoint, option):
    spec = _reset(checkpoint.spec, option)
    roles = set(end_weights(spec))
    for index, layer in enumerate(spec.layers):
        roles |= {f"layers.{index}.{role}" for role in layer_weights(layer, spec.hidden_size)}
    weights = {role: weight for role, weight in checkpoint.weights.items() if role in roles}
    tensors = {weight.name: checkpoint.tensors[weight.name] for weight in weights.values()}
    return replace(checkpoint, spec=spec, weights=weights, tensors=tensors)


def _reset(spec, option):
    if type(spec) is tuple:
        return tuple(_reset(part, option) for part in spec)
    if not is_dataclass(spec):
        return spec
    kind = type(spec).__name__
    return replace(
        spec,
        **{
            field.name: field.default if f"{kind}.{field.name}" == option else _reset(getattr(spec, field.name), option)
            for field in fields(spec)
        },
    )
