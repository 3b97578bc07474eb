import io
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[2]
CAT = (ROOT / "samples/media/cat.jpg").read_bytes()
ROCKET = (ROOT / "samples/media/rocket.jpg").read_bytes()
SPEECH = (ROOT / "samples/media/speech.wav").read_bytes()


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@cache
def picture(width, height, seed=0):
    """A PNG of coloured blotches, which survive any resizing."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return file_of(Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST))
