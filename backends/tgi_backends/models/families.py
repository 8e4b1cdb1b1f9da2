"""A class for each family, named as LightLLM names them: `LlamaTpPartModel`, `Qwen2MoeTpPartModel` and so on.

A family is data, so its class only says which checkpoints it accepts.
"""

from collections.abc import Mapping
from typing import Any

from loguru import logger

from tgi_backends.architectures.registry import CLASS_PREFIXES
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.models.tppart import TpPartModel
from tgi_backends.options.kvargs import Kvargs

# Variants that LightLLM gives classes of their own.
_VARIANTS = {
    "Baichuan7b": ("baichuan", "7b"),
    "Baichuan13b": ("baichuan", "13b"),
    "Baichuan2_7b": ("baichuan", "2-7b"),
    "Baichuan2_13b": ("baichuan", "2-13b"),
}


def _define(prefix: str, base: type[TpPartModel], *accepts: str) -> type[TpPartModel]:
    doc = f"Loads a {' '.join(accepts)} checkpoint, and raises LoadError for any other."
    # Pickle looks a class up in its module, and callers send these to their ranks' processes.
    return type(f"{prefix}TpPartModel", (base,), {"accepts": accepts, "__doc__": doc, "__module__": __package__})


def _define_all() -> dict[str, type[TpPartModel]]:
    """The most specific come last."""
    by_prefix = {prefix: _define(prefix, TpPartModel, name) for name, prefix in CLASS_PREFIXES.items()}
    for prefix, (family, variant) in _VARIANTS.items():
        by_prefix[prefix] = _define(prefix, by_prefix[CLASS_PREFIXES[family]], family, variant)
    return {model_class.__name__: model_class for model_class in by_prefix.values()}


MODEL_CLASSES = _define_all()


def load_model(kvargs: Mapping[str, Any] | Kvargs) -> TpPartModel:
    """Build the class of the checkpoint's family, or a plain `TpPartModel` if it has none, for an engine to run."""
    kvargs = kvargs if isinstance(kvargs, Kvargs) else Kvargs.parse(kvargs)
    checkpoint = open_checkpoint(kvargs)
    model_class = next((each for each in reversed(MODEL_CLASSES.values()) if each.loads(checkpoint)), TpPartModel)
    if kvargs.tp_rank == 0:
        logger.info("Building {}", model_class.__name__)
    return model_class(kvargs, checkpoint, frees_windows=True)
