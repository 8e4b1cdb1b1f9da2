"""Checkpoint in, tokens out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tgi_backends.common.errors import LoadError, RequestError
    from tgi_backends.llm import LLM, Completion
    from tgi_backends.options.sampling import SamplingParams

__all__ = ["LLM", "Completion", "LoadError", "RequestError", "SamplingParams"]

# Imported on first use, since the launcher and the router import this package and must stay free of torch.
_MODULES = {
    "LLM": "llm",
    "Completion": "llm",
    "LoadError": "common.errors",
    "RequestError": "common.errors",
    "SamplingParams": "options.sampling",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
