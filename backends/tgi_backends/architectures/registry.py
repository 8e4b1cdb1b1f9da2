"""From a config to its family and its spec."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.vision import VisionFamily
from tgi_backends.common.errors import Inexpressible, LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec, Task

# Each file beside this one is a family, and is named after its `model_type`.
_MODEL_TYPES = sorted(
    module.name for module in iter_modules([str(Path(__file__).parent)]) if module.name not in ("parts", "registry")
)
_EVERY = {name: import_module(f"{__package__}.{name}").FAMILY for name in _MODEL_TYPES}
FAMILIES = {name: family for name, family in _EVERY.items() if isinstance(family, Family)}
VISION_FAMILIES = {name: family for name, family in _EVERY.items() if isinstance(family, VisionFamily)}
CLASS_PREFIXES: dict[str, str] = {name: family.class_prefix for name, family in _EVERY.items()}

_CLASSES = {
    (family.class_prefix + suffix).lower(): (name, task)
    for name, family in FAMILIES.items()
    for suffix, task in family.tasks.items()
}
_ALIASES = {alias.lower(): name for name, family in FAMILIES.items() for alias in family.aliases}
# Keys that change the arithmetic in some family, each with the value at which it does not. Another family's config
# that sets one describes some other model, so it must not pass unread.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_multiplier"), None),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), 1),
    **dict.fromkeys(("alibi", "parallel_attn", "use_parallel_residual", "use_qk_norm", "qk_layernorm"), False),
}


def has_family(settings: Settings) -> bool:
    """Whether our own layers are to serve it. A config that is merely wrong counts, so that `describe` says why."""
    try:
        describe(settings)
    except LoadError as error:
        return not isinstance(error, Inexpressible)
    return True


def describe(settings: Settings) -> ModelSpec:
    """Raises Inexpressible for a model that no family can express."""
    model_type = identify_vision(settings)
    if not model_type:
        return _describe_decoder(settings)
    family = VISION_FAMILIES[model_type]
    named = Settings({**settings.values, "model_type": model_type}, settings.origin, settings.labels)
    return family.describe(named, _describe_decoder(family.decoder_settings(settings)))


def _describe_decoder(settings: Settings) -> ModelSpec:
    model_type, task = _identify(settings)
    if not settings.flag("is_causal", True):
        settings.refuse("is_causal", "only models with causal attention are supported")
    family = FAMILIES[model_type]
    config = family.read(settings, model_type)
    if config.flag("use_bidirectional_attention"):
        config.refuse("use_bidirectional_attention", "only models with causal attention are supported")
    spec = family.describe(config)
    if settings.has("beacon_window") and (not spec.cache_policy.compresses_from or task == "embed"):
        settings.refuse("beacon_window", "Activation Beacon is supported only for Llama models that generate text")
    for key, neutral in _NEUTRAL_VALUES.items():
        if key not in config.keys_read:
            config.require(**{key: neutral})
    return replace(spec, task=task)


def identify_vision(settings: Settings) -> str | None:
    """Gemma 3's and Llama 4's decoders answer for their other classes, and for a config with no `text_config`."""
    classes = {str(name).strip().lower() for name in settings.items("architectures")}
    for name, family in VISION_FAMILIES.items():
        is_named = f"{family.class_prefix}{family.class_suffix}".lower() in classes
        if is_named or (settings.word("model_type") == name and not classes):
            return name if settings.has("text_config") or not family.is_optional else None
    return None


def _identify(settings: Settings) -> tuple[str, Task]:
    classes = [str(name).strip().lower() for name in settings.items("architectures")]
    if aliased := next(filter(None, map(_ALIASES.get, classes)), None):
        return aliased, "generate"
    unknown: tuple[str, Task] = ("", "generate")
    implied, task = next((_CLASSES[name] for name in classes if name in _CLASSES), unknown)
    model_type = settings.word("model_type", implied)
    model_type = _ALIASES.get(model_type, model_type)
    if not model_type:
        key = "architectures" if classes else "model_type"
        settings.refuse(key, f"this architecture is not supported. Choose a model of type {', '.join(_EVERY)}")
    if model_type not in FAMILIES:
        settings.refuse("model_type", "it has no family here", Inexpressible)
    if classes and not implied:
        if settings.section("auto_map").has("AutoModelForCausalLM"):
            settings.refuse("architectures", "this class comes with code of its own", Inexpressible)
        known = ", ".join(FAMILIES[model_type].class_prefix + suffix for suffix in FAMILIES[model_type].tasks)
        settings.refuse("architectures", f"only {known} are supported. If it computes what one does, name that one")
    return model_type, task
