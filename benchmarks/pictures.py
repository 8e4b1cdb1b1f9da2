"""Drawn pictures, and a model that cuts them into fewer tiles."""

import json
import random
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw

from tgi_backends.checkpoints.layout import PREPROCESSOR


def picture(seed: int, size: tuple[int, int] = (60, 37)) -> bytes:
    """Coloured discs, as a PNG file."""
    draw, image, file = random.Random(seed), Image.new("RGB", size, "white"), BytesIO()
    for _ in range(12):
        centre, colour = [draw.randrange(side) for side in size], tuple(draw.randbytes(3))
        ImageDraw.Draw(image).circle(centre, max(size) / 5, colour)
    image.save(file, "PNG")
    return file.getvalue()


def with_longest_edge(model: Path, folder: Path, pixels: int) -> Path:
    """Fills `folder` with links to an Idefics 3 model's files, but for the size that it scales pictures to."""
    settings = json.loads((model / PREPROCESSOR).read_text()) | {"size": {"longest_edge": pixels}}
    (folder / PREPROCESSOR).write_text(json.dumps(settings))
    for path in model.iterdir():
        if path.name != PREPROCESSOR:
            (folder / path.name).symlink_to(path)
    return folder
