"""Conversion of any Pillow image mode to 8-bit sRGB, on a white background."""

import io
import re

import numpy as np
from PIL import ExifTags, Image, ImageCms

from despina.multimodal.hdr import tone_map

_IS_SRGB = re.compile(r"sRGB( IEC| built-in|$)")


def to_srgb(image: Image.Image, hdr: tuple[int, int] | None = None) -> Image.Image:
    """Convert `image`. If it is HDR, `hdr` has its transfer function and its primaries."""
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        is_grey = image.mode in ("L", "LA")
        image = image if image.mode == "RGBA" else image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if is_grey else "RGB")
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if hdr:
        image = tone_map(image.convert("RGB"), *hdr)
    elif profile:
        image = _from_profile(image, profile)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is not None:
        image.paste("white", mask=alpha.point(lambda opacity: 255 - opacity))
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale an integer or float greyscale `image` to 8 bits. Pillow's `convert` would clip it."""
    values = np.asarray(image)
    if image.mode == "F":  # from 0 to 1 by convention, but tools also write the values of integer formats
        values = np.nan_to_num(values, posinf=0, neginf=0)
        peak = float(values.max())
        values *= 255 / next((top for top in (1, 255, 65535) if peak <= 2 * top), peak)  # filters overshoot
        return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    is_signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    if bits == 32:
        values = values if is_signed else values.view(np.uint32)
        bits = max(8, -(-int(values.max()).bit_length() // 8) * 8)  # they are seldom all in use
    elif is_signed:
        bits -= 1
    grey = Image.fromarray((values >> (bits - 8)).clip(0, 255).astype(np.uint8))
    if (hidden := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != hidden).convert("L"))
    return grey


def _from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert `image` from its ICC `profile` to sRGB. Like viewers, ignore a broken or mismatched profile."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _IS_SRGB.match(source.profile.profile_description or ""):
            return image
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError, TypeError, ValueError):
        return image
