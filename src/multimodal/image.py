"""Image decoding, from a file's bytes to the upright RGB image that a viewer would show."""

import contextlib
import io
import re
from collections.abc import Iterator
from functools import cache

from PIL import ExifTags, Image, UnidentifiedImageError

from despina.errors import InvalidRequest
from despina.multimodal.colour import to_srgb
from despina.multimodal.hdr import HDR_TRANSFERS

# Pillow reads more, and starts Ghostscript for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
# What people send that Pillow does not know.
_SIGNATURES = {
    "SVG": rb"\s*(<\?xml.*|<!.*)?<svg",
    "HTML": rb"(?i)\s*<(!doctype )?html",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "HEIF (it needs Despina's `heic` extra)": rb"....ftyp(hei|hev)",
    "AVIF (it needs a newer Pillow)": rb"....ftypavi",
    "MP4 (send it as a video)": rb"....ftyp(iso|mp4|qt)",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow does not report these: a PNG's cICP chunk, and the first colour box of an AVIF or a HEIC.
_COLOUR_TAGS = re.compile(
    rb"(?:\x89PNG(?>.*?(?=IDAT|cICP))cICP|....ftyp(?>.*?colr)nclx\x00)(?P<primaries>.)\x00?(?P<transfer>.)",
    re.DOTALL,
)
_HEADER_BYTES = 2**16
_THICKENED_SIZE = (2048, 64)


@cache
def image_formats() -> list[str]:
    """Return Pillow's names of the formats that we read, of those that are installed."""
    Image.init()
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return [name for name in _FORMATS if name in Image.OPEN]


def _why_unreadable(data: bytes) -> str:
    """Say why `data` cannot be opened, from its signature alone, so that no other format's parser runs."""
    head = data[:16].ljust(16)
    known = [name for name, (_, accepts) in Image.OPEN.items() if accepts and accepts(head) is True]
    if ours := [name for name in known if name in image_formats()]:
        return f"the image cannot be decoded (its {ours[-1]} header is broken or cut off)"
    names = [name for name, start in _SIGNATURES.items() if re.match(start, data[:1024], re.DOTALL)] + known
    found = f"; it looks like {names[0]}" if names else ""
    return f"this is not an image in one of the formats {', '.join(image_formats())}{found}"


@contextlib.contextmanager
def open_image(data: bytes, frame: int = 0) -> Iterator[Image.Image]:
    """Open `data` at `frame`. Any failure, also inside the block, becomes an InvalidRequest."""
    try:
        image = Image.open(io.BytesIO(data), formats=image_formats())
        if frame:
            image.seek(frame)
        yield image
    except UnidentifiedImageError as error:
        raise InvalidRequest(_why_unreadable(data)) from error
    except Exception as error:  # a broken file can raise nearly anything in Pillow
        raise InvalidRequest(f"the image cannot be decoded ({error})") from error


def check_pixels(num_pixels: int, max_pixels: int, what: str = "has") -> None:
    """Refuse an image of over `max_pixels`. `what` is the verb in the error."""
    if num_pixels > max_pixels:
        raise InvalidRequest(
            f"the image {what} {num_pixels} pixels, over the limit of {max_pixels} (`max_image_pixels`)"
        )


def allow_pixels(max_pixels: int) -> None:
    """Raise Pillow's limit for this process, if it would refuse an image of `max_pixels`."""
    # Pillow's own limit is twice this global, and by default under ours. It has to stay on: a GIF's
    # header alone can make Pillow allocate.
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2


def check_image(data: bytes, max_pixels: int, frame: int = 0) -> tuple[int, int]:
    """Return the image's (width, height) from its header, and refuse one over `max_pixels`."""
    allow_pixels(max_pixels)
    try:
        with open_image(data, frame) as image:
            width, height = image.size
    except InvalidRequest as error:
        is_bomb = isinstance(error.__cause__, Image.DecompressionBombError)
        if is_bomb and (count := re.search(r"\d+", str(error.__cause__))):
            check_pixels(int(count[0]), max_pixels)
        raise
    check_pixels(width * height, max_pixels)
    return width, height


def _hdr_tags(data: bytes) -> tuple[int, int] | None:
    """Return an HDR image's transfer function and primaries."""
    tags = _COLOUR_TAGS.match(data, endpos=_HEADER_BYTES)
    if tags is None or ord(tags["transfer"]) not in HDR_TRANSFERS:
        return None
    return ord(tags["transfer"]), ord(tags["primaries"])


def decode_image(data: bytes, frame: int = 0) -> Image.Image:
    """Decode a frame of `data` into an upright sRGB image."""
    with open_image(data, frame) as stored:
        stored.load()
        transpose = None
        # Not Pillow's `exif_transpose`, which also writes the tags back, and fails on untidy ones.
        with contextlib.suppress(Exception):
            transpose = _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
        image = to_srgb(stored, _hdr_tags(data))
        image.info = {}  # or a processor may rotate it again
        return image if transpose is None else image.transpose(transpose)


def widen_thin_image(image: Image.Image) -> Image.Image | None:
    """Resize a very thin `image` to an aspect ratio that every processor takes. Return None for any other."""
    long, short = _THICKENED_SIZE
    if max(image.size) * short <= min(image.size) * long:
        return None
    length = min(long, max(image.size))
    size = (length, -(-length * short // long))
    return image.resize(size if image.width > image.height else size[::-1])
