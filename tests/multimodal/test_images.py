import base64
import io
import random
import subprocess

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from despina import InvalidRequest
from despina.multimodal.image import check_image, decode_image
from despina.multimodal.payload import file_bytes
from tests.support.media import CAT, file_of, picture, png_header

pillow_heif.register_heif_opener()  # to write the files
BLOTCHES = Image.open(io.BytesIO(picture(192, 96))).copy()
SPELLINGS = {
    "raw": CAT,
    "base64": base64.b64encode(CAT),
    "text": base64.b64encode(CAT).decode(),
    "line breaks": base64.encodebytes(CAT).replace(b"\n", b"\r\n"),
    "URL-safe, unpadded": base64.urlsafe_b64encode(CAT).rstrip(b"="),
    "data URL": b"data:image/jpeg;base64," + base64.b64encode(CAT),
}


def assert_alike(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, float) - np.asarray(expected)).mean() < 8  # some formats are lossy


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_file(spelling):
    assert file_bytes(SPELLINGS[spelling]) == CAT


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (b"", "the file is empty"),
        (b"https://localhost/cat", "a URL or a path"),
        ("/photos/my cat.jpeg", "a URL or a path"),
        ("C:\\Фото\\cat.jpg".encode(), "a URL or a path"),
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


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_photo_is_made_upright(format, orientation):
    exif, stored = Image.Exif(), BLOTCHES.copy()
    exif[0x0112] = stored.getexif()[0x0112] = orientation
    decoded = decode_image(
        file_of(BLOTCHES, format, exif=exif.tobytes(), quality=95)
        if format != "TIFF"
        else file_of(BLOTCHES, format, exif=exif)
    )
    assert_alike(decoded, ImageOps.exif_transpose(stored))
    assert ImageOps.exif_transpose(decoded).tobytes() == decoded.tobytes()  # and it cannot be turned twice


def test_broken_tags_and_profiles_do_no_harm():
    data = file_of(BLOTCHES, exif=b"Exif\0\0not a TIFF header", icc_profile=b"junk")
    assert decode_image(data).tobytes() == BLOTCHES.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "MPO"])
def test_each_container_gives_its_first_frame_and_is_refused_when_cut_off(format):
    frames = {} if format in ("JPEG", "BMP") else {"save_all": True, "append_images": [BLOTCHES.rotate(180)]}
    assert_alike(decode_image(file_bytes(file_of(BLOTCHES, format, **frames))), BLOTCHES)
    whole = file_of(Image.open(io.BytesIO(CAT)), format)
    for size in (30, len(whole) // 2, len(whole) * 9 // 10):
        with pytest.raises(InvalidRequest, match="cannot be decoded"):
            decode_image(whole[:size])


@pytest.mark.parametrize(
    ("data", "name"),
    [
        *((file_of(BLOTCHES, name), name) for name in ("EPS", "ICO", "PPM", "JPEG2000")),
        (b'<?xml version="1.0"?>\n<svg width="9"></svg>', "SVG"),
        (b"<!DOCTYPE html><p>Not found", "HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_and_no_program_is_run(data, name, monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **_: started.append(arguments))
    with pytest.raises(InvalidRequest, match=f"it looks like {name}$"):
        decode_image(file_bytes(data))
    assert not started


def paletted(*colour):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, *colour])
    return image


def grey(value, dtype):
    return Image.fromarray(np.full((2, 2), value, dtype))


@pytest.mark.parametrize(
    ("data", "pixel"),
    [
        (file_of(paletted(9, 8, 7)), (9, 8, 7)),
        (file_of(paletted(9, 8, 7), transparency=1), (255,) * 3),
        (file_of(paletted(9, 8, 7), "GIF", transparency=1), (255,) * 3),
        (file_of(Image.new("RGB", (2, 2), (9, 8, 7)), transparency=(9, 8, 7)), (255,) * 3),
        (file_of(Image.new("RGBA", (2, 2), (255, 0, 0, 51))), (255, 204, 204)),
        (file_of(Image.new("LA", (2, 2), (0, 204))), (51,) * 3),
        (file_of(Image.new("1", (2, 2), 1)), (255,) * 3),
        (file_of(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (file_of(grey(0x4000, np.uint16), transparency=0x4000), (255,) * 3),
        (file_of(grey(0x4000, np.uint16), transparency=0x4001), (64,) * 3),
        (file_of(grey(0x4000, ">u2"), "TIFF"), (64,) * 3),
        (file_of(grey(0x4000, np.int32), "TIFF"), (64,) * 3),
        (file_of(grey(0x4000_0000, np.int32), "TIFF"), (64,) * 3),
        (file_of(grey(0.25, np.float32), "TIFF"), (64,) * 3),
        (file_of(grey(64, np.float32), "TIFF"), (64,) * 3),
        (file_of(grey(1.01, np.float32), "TIFF"), (255,) * 3),
    ],
    ids=lambda value: str(value[:4]),
)
def test_depth_is_scaled_and_transparency_flattened(data, pixel):
    decoded = decode_image(data)
    assert (decoded.mode, decoded.getpixel((0, 0))) == ("RGB", pixel)


@pytest.mark.parametrize(("mode", "format"), [("RGB", "TIFF"), ("RGBA", "PNG"), ("P", "PNG")])
def test_a_colour_profile_is_applied(mode, format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    image = paletted(200, 100, 30).convert(mode)
    assert decode_image(file_of(image, format, icc_profile=srgb)).getpixel((0, 0)) == (200, 100, 30)
    assert decode_image(file_of(image, format, icc_profile=swapped)).getpixel((0, 0)) == (30, 100, 200)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_ours_and_comes_from_the_header():
    assert check_image(png_header(25_000, 10_000), 250_000_000) == (25_000, 10_000)  # over Pillow's own
    for width, limit in [(25_001, 250_000_000), (10**6, 250_000_000), (2, 19_999)]:
        with pytest.raises(InvalidRequest, match=f"has {width}0000 pixels, over the limit of {limit} "):
            check_image(png_header(width, 10_000), limit)


def test_any_bytes_come_back_from_any_spelling_of_base64():
    rng = random.Random(0)
    for _ in range(2000):
        data = rng.randbytes(rng.randint(1, 300))
        text = rng.choice([base64.b64encode, base64.urlsafe_b64encode])(data).decode()
        text, width = rng.choice([text, text.rstrip("=")]), rng.randint(1, 100)
        text = rng.choice(["\n", "\r\n", " "]).join(
            text[at : at + width] for at in range(0, len(text), width)
        )
        text = rng.choice(["", "\n", "\ufeff", "data:;base64,", " DATA:image/png;charset=x;BASE64,"]) + text
        assert file_bytes(text, len(data)) == file_bytes(text.encode(), len(data)) == data
        at = rng.randint(text.find(",") + 1, len(text))
        with pytest.raises(InvalidRequest):  # and a stray character is never skipped
            file_bytes(text[:at] + rng.choice("!*é\ud800\0") + text[at:])
