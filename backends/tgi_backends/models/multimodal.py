"""The `multimodal_params` of LightLLM's `forward`."""

import base64
from collections.abc import Mapping
from typing import Any

import torch

from tgi_backends.common.errors import RequestError
from tgi_backends.layers.parallel import Group
from tgi_backends.models.images import ImageEncoder
from tgi_backends.models.layout import EncodedImage

_FORM = 'Give one {"images": [...]} for each request, and no other media.'


def holds_media(params: object) -> bool:
    """LightLLM's server passes a `{"images": []}`, or an object like it, even for a request that is only text."""
    if hasattr(params, "images"):
        params = vars(params)
    if isinstance(params, Mapping):
        params = list(params.values())
    return any(map(holds_media, params)) if isinstance(params, list | tuple) else params is not None


def encode_params(params: object, count: int, encoder: ImageEncoder | None, group: Group) -> list[list[EncodedImage]]:
    """Each request's images. Only rank 0 has an `encoder`, and the others learn the images' shapes or its error."""
    encoded, problem = [], None
    if encoder:
        try:
            if not isinstance(params, list | tuple) or len(params) != count:
                raise RequestError(_FORM)
            files = [encoder.check(list(map(_file, _images(entry)))) for entry in params]
            encoded = [[encoder.encode(file).result.result() for file in own] for own in files]
        except Exception as error:  # whatever it is, the other ranks must not be left waiting
            problem = f"multimodal_params: {error}"
    shapes = [[(len(image.features), image.grid, image.padding) for image in own] for own in encoded]
    shapes, problem = group.all_gather([shapes, problem])[0]
    if problem:
        raise RequestError(problem)
    return encoded or [[EncodedImage(b"", torch.empty(rows, 0), *rest) for rows, *rest in own] for own in shapes]


def _images(entry: Any) -> list[Any]:
    if not holds_media(entry):
        return []
    fields = vars(entry) if hasattr(entry, "images") else entry
    if not isinstance(fields, Mapping) or not isinstance(fields.get("images"), list | tuple):
        raise RequestError(_FORM)
    if holds_media({**fields, "images": None}):
        raise RequestError(_FORM)
    return list(fields["images"])


def _file(image: Any) -> bytes:
    from tgi_backends.vision.files import as_file

    if not isinstance(image, Mapping):
        return as_file(image)
    if image.get("type") != "base64" or "data" not in image:
        raise RequestError('An image that is a dict has the form {"type": "base64", "data": ...}. No URL is fetched.')
    return base64.b64decode(image["data"])
