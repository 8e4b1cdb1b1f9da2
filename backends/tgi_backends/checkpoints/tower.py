"""A vision model's tensors beside its decoder's, and whether its images can be served."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from tgi_backends.checkpoints.layout import PREPROCESSOR
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.files import is_present, read_optional_json

_EXTRA = ("transformers", "PIL", "torchvision")


def why_no_images(folder: Path, tower: Mapping[str, StoredTensor]) -> str | None:
    if not tower:
        return f"The checkpoint in {folder} has no vision tower. For images, choose one that has."
    # Transformers 5 saves these settings inside the processor's.
    if not is_present(folder / PREPROCESSOR) and "image_processor" not in read_optional_json(
        folder / "processor_config.json"
    ):
        return f"Images need the model's {PREPROCESSOR}. Put it in {folder}."
    if not all(map(find_spec, _EXTRA)):
        return "Images need the vision extra: run `pip install '.[vision]'` in Lightshard's folder."
    return None
