"""From a config to its family."""

from dataclasses import replace

from tgi_backends.architectures import baichuan, llama, mistral, mixtral, qwen2, qwen2_moe, qwen3, qwen3_moe
from tgi_backends.architectures.blocks import Family
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig, Task

# By `model_type`.
FAMILIES: dict[str, Family] = {
    "baichuan": baichuan.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen2_moe": qwen2_moe.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
}
_TASKS: dict[str, Task] = {"ForCausalLM": "generate", "Model": "embed", "EmbeddingModel": "embed"}
_CLASSES = {
    (family.class_prefix + suffix).lower(): (name, task)
    for name, family in FAMILIES.items()
    for suffix, task in _TASKS.items()
}


def has_family(settings: Settings) -> bool:
    """A config that names no type at all counts, so that `configure` says what is missing."""
    classes = [str(name).strip().lower() for name in settings.items("architectures")]
    if not settings.has("model_type"):
        return True
    has_other_code = classes and settings.section("auto_map").has("AutoModelForCausalLM")
    return settings.word("model_type") in FAMILIES and (not has_other_code or any(name in _CLASSES for name in classes))


def configure(settings: Settings) -> ModelConfig:
    classes = [str(name).strip().lower() for name in settings.items("architectures")]
    implied, task = next((_CLASSES[name] for name in classes if name in _CLASSES), ("", _TASKS["ForCausalLM"]))
    model_type = settings.word("model_type", implied)
    if model_type not in FAMILIES:
        key = "architectures" if classes and not model_type else "model_type"
        named = f" ({settings.items('architectures')[0]})" if classes and model_type else ""
        settings.refuse(key, f"this architecture{named} is not supported. Choose a model of type {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    if classes and not implied:
        known = ", ".join(family.class_prefix + suffix for suffix in _TASKS)
        settings.refuse("architectures", f"only {known} are supported. If it computes what one does, name that one")
    if not settings.flag("is_causal", True):
        settings.refuse("is_causal", "only models with causal attention are supported")

    config = family.configure(settings)
    if settings.has("beacon_window") and (config.beacon is None or task == "embed"):
        settings.refuse("beacon_window", "Activation Beacon is supported only for Llama models that generate text")
    return replace(config, task=task)
