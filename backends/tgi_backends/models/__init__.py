"""Tensor-parallel models in LightLLM's style: one process per rank builds one from a kvargs mapping.

Besides `TpPartModel`, there is a class for each family, such as `LlamaTpPartModel` and `Baichuan13bTpPartModel`.
"""

from typing import TYPE_CHECKING

from tgi_backends.common.errors import LoadError
from tgi_backends.models.families import MODEL_CLASSES
from tgi_backends.models.tppart import TpPartModel

globals().update(MODEL_CLASSES)
__all__ = ["LoadError", "TpPartModel", *MODEL_CLASSES]

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[TpPartModel]: ...
