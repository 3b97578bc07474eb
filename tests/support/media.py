import base64
import io
import struct
import zlib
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


def png_header(width, height):
    """A small PNG that claims this size."""
    file = picture(1, 1)
    chunk = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + file[33:]


def image_part(file):
    """Of a chat message. `file` is bytes or a URL."""
    url = file if isinstance(file, str) else f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


def turn(role, *parts):
    """A chat message with a list of parts: text, a file's bytes or a finished part."""
    makers = {str: text_part, bytes: image_part, dict: dict}
    return {"role": role, "content": [makers[type(part)](part) for part in parts]}
