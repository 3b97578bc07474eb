"""From a file's bytes to the upright RGB image that a person would see."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from despina.errors import InvalidRequest

# Pillow reads more, and starts Ghostscript for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(data: bytes) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=formats)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except UnidentifiedImageError as error:
        raise InvalidRequest(f"this is not an image in one of the formats {', '.join(formats)}") from error
    except Exception as error:  # a broken file can raise nearly anything in Pillow
        raise InvalidRequest(f"the image cannot be decoded ({error})") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
