import base64

import numpy as np
import pytest
from PIL import Image

from despina import InvalidRequest
from despina.multimodal.image import decode_image
from despina.multimodal.payload import file_bytes
from tests.support.media import CAT, file_of

SPELLINGS = {
    "raw": CAT,
    "base64": base64.b64encode(CAT),
    "text": base64.b64encode(CAT).decode(),
    "line breaks": base64.encodebytes(CAT).replace(b"\n", b"\r\n"),
    "URL-safe, unpadded": base64.urlsafe_b64encode(CAT).rstrip(b"="),
    "data URL": b"data:image/jpeg;base64," + base64.b64encode(CAT),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_file(spelling):
    assert file_bytes(SPELLINGS[spelling]) == CAT


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (b"", "the file is empty"),
        (b"https://localhost/cat", "a URL or a path"),
        ("/photos/my cat.jpeg", "a URL or a path"),
        (b"not base64!", "not base64"),
        (base64.b64encode(b"plain words"), "not an image"),
        (CAT[:2000], "cannot be decoded"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n\x00", "not an image"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_no_image_is_refused(element, message):
    with pytest.raises(InvalidRequest, match=message):
        decode_image(file_bytes(element))


@pytest.mark.parametrize("spelling", ["raw", "base64"])
def test_a_file_over_the_limit_is_refused(spelling):
    assert file_bytes(SPELLINGS[spelling], len(CAT)) == CAT
    with pytest.raises(InvalidRequest, match=f"has {len(CAT)} bytes, over the limit"):
        file_bytes(SPELLINGS[spelling], len(CAT) - 1)


@pytest.mark.parametrize(
    ("image", "format", "pixel"),
    [
        *(
            (Image.new("RGB", (2, 2), (255, 0, 0)), name, (255, 0, 0))
            for name in ("PNG", "GIF", "BMP", "TIFF")
        ),
        (Image.new("L", (2, 2), 9), "PNG", (9, 9, 9)),
        (Image.new("RGBA", (2, 2), (1, 2, 3, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF", (0, 255, 255)),
        (Image.fromarray(np.full((2, 2), 0x4000, np.uint16)), "PNG", (64, 64, 64)),
    ],
)
def test_each_kind_of_pixel_becomes_rgb(image, format, pixel):
    decoded = decode_image(file_of(image, format))
    assert (decoded.mode, decoded.getpixel((0, 0))) == ("RGB", pixel)


def test_a_rotated_photo_is_made_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(file_of(Image.new("RGB", (8, 2)), "JPEG", exif=exif)).size == (2, 8)
