"""Reads an image file as the picture that a viewer would show."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tgi_backends.common.errors import RequestError

# Pillow reads dozens more, some through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MOST_ELONGATED = 200  # Qwen2-VL's limit. Scaling a thinner image's short side up would take gigabytes


def open_image(file: bytes, most_pixels: int) -> Image.Image:
    """Reads and checks only the header."""
    with _explained():
        image = Image.open(BytesIO(file), formats=_FORMATS)
    width, height = image.size
    if width * height > most_pixels:
        raise RequestError(
            f"An image has {width} x {height} pixels, and the limit is {most_pixels} in all. "
            "Scale it down, or raise --max-image-pixels."
        )
    if max(image.size) > _MOST_ELONGATED * min(image.size):
        raise RequestError(
            f"An image has {width} x {height} pixels, and one side may be at most {_MOST_ELONGATED} times the other. "
            "Crop or pad it."
        )
    return image


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent. Of an animation, the first frame."""
    with _explained():
        image.load()
        with suppress(Exception):  # viewers too pass over broken EXIF data
            image = ImageOps.exif_transpose(image)
        if image.mode[0] in "IF":  # converting would clip these, not scale them
            levels = np.asarray(image, np.float32) * (255 if image.mode == "F" else 255 / 65535)
            image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def as_file(image: object) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, Image.Image):
        raise RequestError(f"An image must be the bytes of its file, or a PIL image. Given: {image!r:.100}")
    file = BytesIO()
    with _explained():
        as_shown(image).save(file, "BMP")
    return file.getvalue()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"An image is not a valid file of any of these formats: {', '.join(_FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise RequestError("An image has too many pixels. Scale it down to within --max-image-pixels.") from None
    except Exception as error:  # each decoder has its own
        raise RequestError(f"An image cannot be read: {error!s:.200}. Send the whole file, or save it again.") from None
