"""Image files as people save them."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from tests.support.vision import picture, saved
from tgi_backends.common.errors import RequestError
from tgi_backends.vision.files import as_file, as_shown, open_image

PHOTO = Image.open(BytesIO(picture(0))).convert("RGB")
GREY = PHOTO.convert("L")


def read(file, most_pixels=10_000):
    return np.asarray(as_shown(open_image(file, most_pixels)), int)


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    return saved(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def sixteen_bits(order):
    return Image.fromarray((np.asarray(GREY, np.uint16) * 257).astype(f"{order}u2"))


def transparent():
    """Black where it was white, and invisible there."""
    pixels = np.array(PHOTO.convert("RGBA"))
    pixels[(pixels == 255).all(-1)] = 0
    return Image.fromarray(pixels)


def claiming(side):
    """A small BMP file whose header says otherwise."""
    file = saved(PHOTO, "BMP")
    return file[:18] + 2 * side.to_bytes(4, "little") + file[26:]


FILES = {
    "rotated JPEG": (turned("JPEG", quality=100, subsampling=0), PHOTO),
    "rotated WebP": (turned("WEBP", lossless=True), PHOTO),
    "rotated TIFF": (turned("TIFF"), PHOTO),
    "broken EXIF": (saved(PHOTO, exif=b"Exif\0\0nonsense"), PHOTO),
    "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO),
    "grey": (saved(GREY), GREY),
    "16-bit PNG": (saved(sixteen_bits("<")), GREY),
    "16-bit TIFF": (saved(sixteen_bits(">"), "TIFF"), GREY),
    "alpha": (saved(transparent()), PHOTO),
    "palette with alpha": (saved(transparent().quantize()), PHOTO),
    "animation": (saved(PHOTO, "GIF", save_all=True, append_images=[GREY]), PHOTO),
    "PIL image": (as_file(transparent()), PHOTO),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_it_is_shown(name):
    file, shown = FILES[name]
    assert np.abs(read(file) - np.asarray(shown.convert("RGB"))).max() <= 4


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a valid file of any of these formats: JPEG"),
        (b"<svg></svg>", "not a valid file"),
        (saved(PHOTO, "EPS"), "not a valid file"),
        (saved(PHOTO, "JPEG")[:-400], "cannot be read: .*truncated"),
        (saved(Image.new("1", (101, 100)))[:60], "101 x 100 pixels, and the limit is 10000"),  # only its header
        (claiming(20_000), "too many pixels"),
        (saved(Image.new("1", (1, 201))), "at most 200 times the other"),
    ],
    ids=["empty", "SVG", "EPS", "cut short", "large", "huge", "thin"],
)
def test_a_bad_file_is_refused(file, message):
    with pytest.raises(RequestError, match=message):
        read(file)
