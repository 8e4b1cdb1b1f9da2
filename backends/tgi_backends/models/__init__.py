"""Tensor-parallel models in LightLLM's style: one process per rank builds one from a kvargs mapping."""

from tgi_backends.common.errors import LoadError
from tgi_backends.models.families import (
    Baichuan2_7bTpPartModel,
    Baichuan2_13bTpPartModel,
    Baichuan7bTpPartModel,
    Baichuan13bTpPartModel,
    LlamaTpPartModel,
    MistralTpPartModel,
)
from tgi_backends.models.tppart import TpPartModel

__all__ = [
    "Baichuan2_7bTpPartModel",
    "Baichuan2_13bTpPartModel",
    "Baichuan7bTpPartModel",
    "Baichuan13bTpPartModel",
    "LlamaTpPartModel",
    "LoadError",
    "MistralTpPartModel",
    "TpPartModel",
]
