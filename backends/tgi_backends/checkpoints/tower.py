"""A vision model's tensors beside its decoder's, and whether its images can be served."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tgi_backends.checkpoints.layout import PREPROCESSOR
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.files import is_present, read_json
from tgi_backends.common.settings import folder_settings

_EXTRA = ("transformers", "PIL", "torchvision")


def image_settings(folder: Path) -> Mapping[str, Any]:
    """The image processor's, which transformers 5 saves inside the processor's."""
    if is_present(folder / PREPROCESSOR):
        return read_json(folder / PREPROCESSOR)
    return folder_settings(folder, "processor_config.json").section("image_processor").values


def why_no_images(folder: Path, tower: Mapping[str, StoredTensor]) -> str | None:
    if not tower:
        return f"The checkpoint in {folder} has no vision tower. For images, choose one that has."
    if not image_settings(folder):
        return f"Images need the model's {PREPROCESSOR}. Put it in {folder}."
    if not all(map(find_spec, _EXTRA)):
        return "Images need the vision extra: run `pip install '.[vision]'` in Lightshard's folder."
    return None
