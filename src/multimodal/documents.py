"""The pages of a PDF or a TIFF, each as an image."""

import re
from types import ModuleType
from typing import NamedTuple

from PIL import ExifTags, Image, ImageSequence

from despina.errors import InvalidRequest
from despina.multimodal.image import check_image, check_pixels, decode_image, open_image

_PDF = re.compile(rb"[\s -~\x00\xef\xbb\xbf]{0,1024}%PDF-")  # viewers allow some text ahead of it
_TIFF = re.compile(rb"II[*+]\x00|MM\x00[*+]")
_NO_PAGE = 0b101  # in a TIFF's NewSubfileType: a smaller copy of another image, or a mask


class Page(NamedTuple):
    """One page of a document, which stands for an image."""

    data: bytes  # the whole file
    number: int  # from 0; in a TIFF, previews count
    piece: int = 0  # of a PDF's page that is so long that it is cut
    may_cut: bool = True  # if not, such a page is shrunk into one piece


def is_document(data: bytes) -> bool:
    """Return whether `data` is a PDF or a TIFF, which may have several pages."""
    return bool(_PDF.match(data) or _TIFF.match(data))


def _pdf() -> ModuleType:
    try:
        import pypdfium2  # noqa: F401
    except ImportError as error:
        raise InvalidRequest("this is a PDF, which needs Despina's `pdf` extra") from error
    from despina.multimodal.pdf import pages

    return pages


def page_numbers(data: bytes, max_count: int, max_pixels: int, may_cut: bool = True) -> list[tuple[int, int]]:
    """List the `number` and the `piece` of the document's Pages, but no more than `max_count`."""
    if _PDF.match(data):
        return _pdf().list_pieces(data, max_count, may_cut)
    check_image(data, max_pixels)
    numbers: list[int] = []
    try:
        with open_image(data) as image:
            for number, frame in enumerate(ImageSequence.Iterator(image)):
                subfile_type = frame.getexif().get(ExifTags.Base.NewSubfileType, 0)
                if not subfile_type & _NO_PAGE:
                    numbers.append(number)
                if len(numbers) == max_count:
                    break
    except InvalidRequest as error:
        raise InvalidRequest(
            f"the TIFF points to a page {len(numbers) + 1}, which is broken or cut off"
        ) from error
    return [(number, 0) for number in numbers or [0]]


def check_page(page: Page, max_pixels: int) -> tuple[int, int]:
    """Return the (width, height) in pixels that the page has at most, and refuse one over `max_pixels`."""
    if not _PDF.match(page.data):
        return check_image(page.data, max_pixels, page.number)
    width, height = _pdf().max_piece_size(page.data, page.number, page.may_cut)
    check_pixels(width * height, max_pixels)
    return width, height


def decode_page(page: Page) -> Image.Image:
    """Draw or decode `page` as an sRGB image."""
    if not _PDF.match(page.data):
        return decode_image(page.data, page.number)
    return _pdf().draw_piece(*page)
