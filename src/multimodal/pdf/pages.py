"""Opens a PDF, and lists, measures and draws its pages."""

import contextlib
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

from despina.errors import InvalidRequest
from despina.multimodal.pdf.annotations import add_missing_appearances, show_widgets_without_a_field
from despina.multimodal.pdf.fonts import check_fonts, use_system_fonts
from despina.multimodal.pdf.pieces import Pieces


class _Document(pdfium.PdfDocument):
    def get_formtype(self) -> int:
        """Claim a form, so that `init_forms` works. A page that was copied from one keeps only its fields."""
        return int(raw.FORMTYPE_ACRO_FORM)


@contextlib.contextmanager
def _open(data: bytes) -> Iterator[Any]:
    use_system_fonts()
    try:
        with contextlib.closing(_Document(data)) as document:
            if raw.FPDF_GetFormType(document) == raw.FORMTYPE_XFA_FULL:
                raise InvalidRequest(
                    "the PDF is an XFA form, whose pages only Adobe's viewer lays out; print it to a new PDF"
                )
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InvalidRequest("the PDF is locked; send a copy without its password") from error
        raise InvalidRequest("the PDF is broken, is cut off or has no pages") from error


def _pieces(document: Any, number: int, may_cut: bool) -> Pieces:
    width, height = document.get_page_size(number)
    if not 0 < width * height < math.inf:
        raise InvalidRequest(f"the PDF is broken: its page {number + 1} is {width:g} by {height:g} points")
    return Pieces(width, height, may_cut)


def list_pieces(data: bytes, max_count: int, may_cut: bool = True) -> list[tuple[int, int]]:
    """List the first `max_count` pieces, each as its page's number and its own number in that page."""
    with _open(data) as document:
        counts = (_pieces(document, number, may_cut).count for number in range(len(document)))
        pieces = ((number, piece) for number, count in enumerate(counts) for piece in range(count))
        return list(islice(pieces, max_count))


def max_piece_size(data: bytes, number: int, may_cut: bool = True) -> tuple[int, int]:
    """Return the largest (width, height) in pixels of a piece of the page `number`."""
    with _open(data) as document:
        return _pieces(document, number, may_cut).max_size


def draw_piece(data: bytes, number: int, piece: int, may_cut: bool = True) -> Image.Image:
    """Draw one piece of the page `number`, with its form fields and annotations."""
    with _open(data) as document:
        page = document[number]
        if is_annotated := raw.FPDFPage_GetAnnotCount(page) > 0:
            add_missing_appearances(page)
            page.close()
            document.init_forms()  # it applies to the pages that are loaded after it
            page = document[number]
            show_widgets_without_a_field(page)
        image = _pieces(document, number, may_cut).draw(page, piece)
        if piece == 0:  # once for the page
            check_fonts(page)
            # Flattening moves the annotations' text to where it can be checked. It is no way to draw them:
            # it shows hidden fields, and loses those without an appearance.
            if is_annotated and page.flatten() == raw.FLATTEN_SUCCESS:
                page.close()
                check_fonts(document[number])
        return image
