"""Fonts that a PDF names and does not embed. PDFium leaves out each character that no installed font has."""

import ctypes
import re
import sys
import unicodedata
from functools import cache
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from despina.errors import InvalidRequest

_CJK = re.compile(
    "[\u1100-\u11ff\u2e80-\u9fff\uac00-\udfff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uffef\U00020000-\U0003ffff]"
)
_EUROPEAN = re.compile("[\x00-\u05ff\u1e00-\u21ff]")  # and Hebrew
_INKED_CATEGORIES = "LMNPS"  # Unicode's letters, marks, numbers, punctuation and symbols
_PRIVATE_USE = "Co"  # the category that Word gives to Wingdings' symbols
_SURROGATE = re.compile("[\ud800-\udfff]")
_PICTOGRAMS = re.compile("W(?:ing|eb)dings", re.IGNORECASE)  # fonts that have symbols at the codes of letters
_MIN_INK_POINTS = 0.1
_MIN_BOLD_WEIGHT = 600  # PDFium derives weights from stems, so that many a regular font has over 400


class _SystemFonts(pdfium.PdfSysfontBase):
    """Stands Liberation in for a missing font. PDFium's own stand-ins have only Western European letters."""

    def MapFont(
        self, info: Any, weight: int, italic: int, charset: int, pitch: int, name: Any, _: Any
    ) -> Any:
        font = super().MapFont(info, weight, italic, charset, pitch, name, _)
        if font or charset != raw.FXFONT_ANSI_CHARSET:
            return font
        family = "Serif" if pitch & raw.FXFONT_FF_ROMAN else "Sans"
        family = "Mono" if pitch & raw.FXFONT_FF_FIXEDPITCH else family
        style = " Bold" * (weight >= _MIN_BOLD_WEIGHT) + " Italic" * bool(italic)
        return self.GetFont(info, ctypes.create_string_buffer(f"Liberation {family}{style}".encode()))


@cache
def use_system_fonts() -> None:
    """Have PDFium look among the installed fonts for those that a PDF does not embed."""
    _SystemFonts().setup()


def _name(getter: Any, font: Any) -> str:
    buffer = ctypes.create_string_buffer(256)
    getter(font, buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def _is_substituted(font: Any) -> bool:
    size = ctypes.c_size_t()  # it stays 0 for a Type 3 font, whose glyphs are drawings in the PDF
    raw.FPDFFont_GetFontData(font, None, 0, size)
    return size.value > 0 and not raw.FPDFFont_GetIsEmbedded(font)


def _is_installed(font: Any) -> bool:
    """Return whether PDFium has found the very font that is named."""
    family = _name(raw.FPDFFont_GetFamilyName, font).replace(" ", "")
    return bool(family) and family in _name(raw.FPDFFont_GetBaseFontName, font).replace(" ", "")


def _is_only_a_code(text: Any, index: int, font: Any) -> bool:
    """Return whether a character is known only by its number in `font`. Another font would draw another."""
    is_pictogram = _PICTOGRAMS.search(_name(raw.FPDFFont_GetBaseFontName, font))
    return bool(is_pictogram or raw.FPDFText_HasUnicodeMapError(text, index))


def _is_drawn(text: Any, index: int, font: Any, character: str) -> bool:
    if _SURROGATE.match(character):  # half of a rare character, which cannot be looked up
        left, bottom, right, top = text.get_charbox(index)
        return bool(min(right - left, top - bottom) > _MIN_INK_POINTS)
    # Every font has ASCII, though a letter that is part of a ligature may not be found alone.
    is_inked = unicodedata.category(character)[0] in _INKED_CATEGORIES
    return character.isascii() or not is_inked or bool(raw.FPDFFont_GetGlyphPath(font, ord(character), 1))


def _missing(font: Any, character: str | None) -> InvalidRequest:
    name = _name(raw.FPDFFont_GetBaseFontName, font)
    advice = ""
    if character and _CJK.match(character):
        advice = " or Noto Sans CJK (`fonts-noto-cjk`)"
    elif character and _EUROPEAN.match(character):
        advice = " or Liberation (`fonts-liberation`)"
    what = repr(character) if character and not _SURROGATE.match(character) else "all its glyphs"
    return InvalidRequest(
        f"the PDF does not embed its font `{name}`, and no font here can draw {what}; "
        f"embed it, or install on the server that font{advice}"
    )


def _is_at_risk(run: Any) -> bool:
    """Return whether a `run` of text is visible, and in a font that the PDF does not embed."""
    is_visible = raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
    return is_visible and _is_substituted(raw.FPDFTextObj_GetFont(run))


def check_fonts(page: Any) -> None:
    """Refuse a `page` with visible text that cannot be drawn. This alters the page, so draw it first."""
    runs = [run for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]) if _is_at_risk(run)]
    if not runs:
        return
    for run in runs:
        left, _, right, _ = run.get_bounds()
        if right - left < _MIN_INK_POINTS:  # as a lone missing character is. PDFium would not list it
            raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(run, 1)
            run.set_matrix(run.get_matrix())  # this measures it again
    text = page.get_textpage()
    for index in range(text.count_chars()):
        if not ((run := raw.FPDFText_GetTextObject(text, index)) and _is_at_risk(run)):
            continue
        font = raw.FPDFTextObj_GetFont(run)
        character = chr(min(raw.FPDFText_GetUnicode(text, index), sys.maxunicode))
        if _is_only_a_code(text, index, font):
            category = unicodedata.category(character)
            if (category[0] in _INKED_CATEGORIES or category == _PRIVATE_USE) and not _is_installed(font):
                raise _missing(font, None)
        elif not _is_drawn(text, index, font, character):
            raise _missing(font, character)
