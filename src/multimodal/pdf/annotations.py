"""Prepares a page's form fields and annotations, so that PDFium draws those that a viewer would show.

An annotation usually brings its own drawing, which is called its appearance. PDFium makes up only some of
those that are missing. The changes here are to the document in memory.
"""

import ctypes
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from pypdfium2 import raw

from despina.errors import InvalidRequest

_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_LINES = (raw.FPDF_ANNOT_LINE, raw.FPDF_ANNOT_POLYLINE, raw.FPDF_ANNOT_POLYGON)
_FONT_SIZE = re.compile(r"(\d{1,4}(?:\.\d*)?)\s*(?:Tf|pt)")  # in an appearance string, or in CSS
_DEFAULT_FONT_SIZE = 12
_MAX_NOTE_LENGTH = 10_000  # characters, which would fill two pages
_LETTER_WIDTH = 0.5  # of the font's size
_LINE_HEIGHT = 1.25  # likewise


def _shown(page: Any) -> Iterator[Any]:
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, at)
        try:
            if not raw.FPDFAnnot_GetFlags(annotation) & _NOT_SHOWN:
                yield annotation
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _wide(text: str) -> Any:
    return ctypes.cast(ctypes.create_string_buffer(f"{text}\0".encode("utf-16-le")), raw.FPDF_WIDESTRING)


def _get(annotation: Any, key: bytes) -> str:
    size = raw.FPDFAnnot_GetStringValue(annotation, key, None, 0)
    buffer = ctypes.create_string_buffer(size)
    raw.FPDFAnnot_GetStringValue(annotation, key, ctypes.cast(buffer, raw.FPDF_WIDESTRING), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _set(annotation: Any, key: bytes, text: str) -> None:
    raw.FPDFAnnot_SetStringValue(annotation, key, _wide(text))


def _set_appearance(annotation: Any, content: str) -> None:
    raw.FPDFAnnot_SetAP(annotation, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, _wide(content))


def _colour(annotation: Any) -> list[float]:
    channels = [ctypes.c_uint() for _ in "rgba"]
    raw.FPDFAnnot_GetColor(annotation, raw.FPDFANNOT_COLORTYPE_Color, *channels)
    return [channel.value / 255 for channel in channels[:3]]


def _draw_lines(annotation: Any, kind: int) -> None:
    if kind == raw.FPDF_ANNOT_LINE:
        points = (raw.FS_POINTF * 2)()
        raw.FPDFAnnot_GetLine(annotation, points[0], points[1])
    else:
        points = (raw.FS_POINTF * raw.FPDFAnnot_GetVertices(annotation, None, 0))()
        raw.FPDFAnnot_GetVertices(annotation, points, len(points))
    colour = " ".join(f"{channel:f}" for channel in _colour(annotation))
    path = " ".join(f"{point.x:f} {point.y:f} {'l' if at else 'm'}" for at, point in enumerate(points))
    stroke = "s" if kind == raw.FPDF_ANNOT_POLYGON else "S"
    _set_appearance(annotation, f"{colour} RG {path} {stroke}")


def _width(page: Any, line: str, size: float) -> float:
    run = raw.FPDFPageObj_NewTextObj(page.pdf, b"Helvetica", size)
    raw.FPDFText_SetText(run, _wide(line))
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    raw.FPDFPageObj_GetBounds(run, left, bottom, right, top)
    raw.FPDFPageObj_Destroy(run)
    return right.value


def _wrap(text: str, size: float, width: float) -> list[str]:
    columns = max(1, int(width / (_LETTER_WIDTH * size)))
    return [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, columns)]


def _write_text(page: Any, annotation: Any, text: str) -> None:
    """Fit `text` into the annotation, in black Helvetica. PDFium would show one line of it at best."""
    if len(text) > _MAX_NOTE_LENGTH:
        raise InvalidRequest(
            f"the PDF has a note of {len(text)} characters and no appearance to draw; print it to a new PDF"
        )
    unknown = [letter for letter in text if not letter.isspace() and not letter.encode("cp1252", "ignore")]
    if unknown:
        raise InvalidRequest(
            f"the PDF has a note with {unknown[0]!r} and no appearance to draw; print it to a new PDF"
        )
    box = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, box)
    left, right = sorted((box.left, box.right))
    bottom, top = sorted((box.bottom, box.top))
    stated = _FONT_SIZE.search(f"{_get(annotation, b'DA')} {_get(annotation, b'DS')}")
    size = (float(stated[1]) if stated else 0) or _DEFAULT_FONT_SIZE
    lines = _wrap(text, size, right - left)
    while len(lines) * size * _LINE_HEIGHT > top - bottom and size > 1:
        size *= 0.9
        lines = _wrap(text, size, right - left)
    widest = max([1, *(_width(page, line, size) for line in lines)])
    percent = 100 * min(1, (right - left) / widest)
    shown = " ".join(f"<{line.encode('cp1252', 'ignore').hex()}> Tj T*" for line in lines)
    style = f"/Undefined {size:f} Tf {size * _LINE_HEIGHT:f} TL {percent:f} Tz"  # such a font is Helvetica
    _set_appearance(annotation, f"BT {style} {left:f} {top - size:f} Td {shown} ET")


def add_missing_appearances(page: Any) -> None:
    """Give a drawing to each line, note and stamp that has none."""
    for annotation in _shown(page):
        if raw.FPDFAnnot_HasKey(annotation, b"AP"):
            continue
        if (kind := raw.FPDFAnnot_GetSubtype(annotation)) in _LINES:
            _draw_lines(annotation, kind)
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            _write_text(page, annotation, _get(annotation, b"Contents"))
        elif kind == raw.FPDF_ANNOT_STAMP:
            _write_text(page, annotation, _get(annotation, b"Name") or "Draft")  # the standard's default


def show_widgets_without_a_field(page: Any) -> None:
    """Turn each into a stamp, which is drawn as it is. Copying a page can part a widget from its field."""
    for annotation in _shown(page):
        is_widget = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET
        if is_widget and raw.FPDFAnnot_GetFormFieldType(page.formenv, annotation) <= 0:
            _set(annotation, b"Subtype", "Stamp")
