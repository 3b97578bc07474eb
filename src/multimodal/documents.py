"""The pages of a PDF or a TIFF, each as an image."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageSequence

from despina.errors import InvalidRequest
from despina.multimodal.image import check_image, check_pixels, decode_image, open_image

_PDF = re.compile(rb"[\s -~\x00\xef\xbb\xbf]{0,1024}%PDF-")  # viewers allow some text ahead of it
_TIFF = re.compile(rb"II[*+]\x00|MM\x00[*+]")
_NO_PAGE = 0b101  # in a TIFF's NewSubfileType: a smaller copy of another image, or a mask
_PDF_SCALE = 2  # pixels to a point: 144 dpi
_PDF_MAX_EDGE = 3072  # pixels; some scanners write a point for each of theirs


class Page(NamedTuple):
    data: bytes  # the whole file
    number: int  # from 0; in a TIFF, previews count


def is_document(data: bytes) -> bool:
    return bool(_PDF.match(data) or _TIFF.match(data))


@contextlib.contextmanager
def _open_pdf(data: bytes) -> Iterator[Any]:
    try:
        import pypdfium2 as pdfium
    except ImportError as error:
        raise InvalidRequest("this is a PDF, which needs Despina's `pdf` extra") from error
    try:
        with contextlib.closing(pdfium.PdfDocument(data)) as document:
            document.init_forms()  # or the values of a filled form are not drawn
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InvalidRequest("the PDF is locked; send a copy without its password") from error
        raise InvalidRequest("the PDF is broken, is cut off or has no pages") from error


def _pdf_scale(page: Any) -> float:
    return min(_PDF_SCALE, _PDF_MAX_EDGE / max(page.get_size()))


def page_numbers(data: bytes, max_count: int, max_pixels: int) -> list[int]:
    """List the document's pages, but no more than `max_count`."""
    if _PDF.match(data):
        with _open_pdf(data) as document:
            return list(range(min(len(document), max_count)))
    check_image(data, max_pixels)
    numbers: list[int] = []
    try:
        with open_image(data) as image:
            for at, frame in enumerate(ImageSequence.Iterator(image)):
                numbers += [] if frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _NO_PAGE else [at]
                if len(numbers) == max_count:
                    break
    except InvalidRequest as error:
        raise InvalidRequest(
            f"the TIFF points to a page {len(numbers) + 1}, which is broken or cut off"
        ) from error
    return numbers or [0]


def check_page(page: Page, max_pixels: int) -> tuple[int, int]:
    """Return the page's (width, height) in pixels, and refuse one over `max_pixels`."""
    if not _PDF.match(page.data):
        return check_image(page.data, max_pixels, page.number)
    with _open_pdf(page.data) as document:
        sheet = document[page.number]
        width, height = (math.ceil(side * _pdf_scale(sheet)) for side in sheet.get_size())
    check_pixels(width * height, max_pixels)
    return width, height


def decode_page(page: Page) -> Image.Image:
    if not _PDF.match(page.data):
        return decode_image(page.data, page.number)
    with _open_pdf(page.data) as document:
        sheet = document[page.number]
        return sheet.render(scale=_pdf_scale(sheet)).to_pil().convert("RGB")
