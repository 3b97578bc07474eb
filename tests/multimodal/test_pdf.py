"""A PDF's pages show what Poppler draws of them, or are refused."""

import io
import re
import subprocess
import sys

import numpy as np
import pypdf
import pytest
from PIL import Image
from pypdf.annotations import FreeText

from despina import InvalidRequest
from despina.multimodal.documents import Page, check_page, decode_page, page_numbers
from tests.support.media import ROOT
from tests.support.pdfs import (
    HELVETICA,
    STYLE,
    appearance,
    assert_same_ink,
    bytes_of,
    cjk_font,
    cjk_line,
    drawn_by_poppler,
    ink,
    page_copied,
    pdf_of,
    spelt_out,
    text_field,
)

JAPANESE = cjk_font("HeiseiMin-W3", "Japan1", "UniJIS-UTF16-H")
YI = cjk_font("A", "Japan1", "Identity-H") | {
    "ToUnicode": {"stream": "1 beginbfchar <2614> <a000> endbfchar"}
}
WRITTEN = {"AP": {"N": appearance("BT /F 20 Tf 2 12 Td (Ann Lee) Tj ET")}}
BOX = {"AP": {"N": {"Yes": appearance("5 5 30 30 re f"), "Off": appearance("5 5 30 2 re f")}}}
WIDGET = {"Type": "/Annot", "Subtype": "/Widget", "Rect": [10, 10, 210, 50], "F": 4}
MARK = WIDGET | {"C": [1, 0, 0]}


def drawn(data):
    return decode_page(Page(data, 0))


def pieces_of(data):
    return [decode_page(Page(data, *both)) for both in page_numbers(data, 64, 10**8)]


@pytest.mark.parametrize(
    ("text", "font"),
    [
        ("東京の請求書です", JAPANESE),
        ("简体中文发票", cjk_font("STSong-Light", "GB1", "UniGB-UCS2-H")),
        ("繁體中文發票", cjk_font("MSung-Light", "CNS1", "UniCNS-UCS2-H")),
        ("한국어청구서", cjk_font("HYSMyeongJo-Medium", "Korea1", "UniKS-UCS2-H")),
    ],
    ids=["Japanese", "simplified Chinese", "traditional Chinese", "Korean"],
)
def test_east_asian_text_without_its_font_is_drawn(text, font):
    data = pdf_of(cjk_line(text), font=font)
    assert_same_ink(drawn(data), drawn_by_poppler(data))


@pytest.mark.parametrize("text", ["Привет", "Ελλάδα", "źčğőř"], ids=["Cyrillic", "Greek", "Latin"])
@pytest.mark.parametrize("font", [("Arial", "TrueType"), ("Verdana", "TrueType"), ("Times-Bold", "Type1")])
def test_other_alphabets_without_their_font_are_drawn(text, font):
    data = pdf_of(**spelt_out(text, *font))
    assert_same_ink(drawn(data), drawn_by_poppler(data), slack=8)  # the two choose different fonts


def test_a_regular_font_with_thick_stems_does_not_turn_bold():
    def amount_of_ink(stem_width):
        line = spelt_out("Invoice", "Verdana")
        metrics = {"ItalicAngle": 0, "Ascent": 1005, "CapHeight": 727, "Descent": -209, "StemV": stem_width}
        line["font"]["FontDescriptor"] |= metrics
        return ink(drawn(pdf_of(**line))).sum()

    assert amount_of_ink(96) < 1.2 * amount_of_ink(80) < amount_of_ink(160)


def test_without_fonts_the_error_names_a_package_that_the_docker_image_has(tmp_path):
    program = """
import ctypes, sys
from pypdfium2 import raw
from despina.multimodal.documents import Page, decode_page
raw.FPDF_DestroyLibrary()
no_folders = (ctypes.POINTER(ctypes.c_char) * 1)()
raw.FPDF_InitLibraryWithConfig(raw.FPDF_LIBRARY_CONFIG(version=2, m_pUserFontPaths=no_folders))
for path in sys.argv[1:]:
    try:
        decode_page(Page(open(path, "rb").read(), 0))
    except Exception as error:
        print(error)
    else:
        print("drawn")
"""
    cases = [
        (pdf_of(cjk_line("東京"), font=JAPANESE), "`HeiseiMin-W3`.*'東'", "fonts-noto-cjk"),
        (pdf_of(cjk_line("東"), font=JAPANESE), "'東'", "fonts-noto-cjk"),
        (pdf_of(annotations=[text_field("東京")], form={}), "'東'", "fonts-noto-cjk"),
        (pdf_of(**spelt_out("Жук")), "'Ж'", "fonts-liberation"),
    ]
    for at, (data, _, _) in enumerate(cases):
        (tmp_path / str(at)).write_bytes(data)
    command = [sys.executable, "-Xutf8", "-c", program, *sorted(tmp_path.iterdir())]
    errors = subprocess.check_output(command, encoding="utf-8").splitlines()
    for error, (_, cause, package) in zip(errors, cases, strict=True):
        assert re.search(f"{cause}.*install.*`{package}`", error), error
        assert package in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pdf_of(**spelt_out("ᚠᚢ", "Futhark")), "font `Futhark`.*draw 'ᚠ'.*install on the server that font$"),
        (pdf_of(cjk_line("\u2614"), font=YI), "draw 'ꀀ'"),
        (
            pdf_of(cjk_line("+HO"), font=cjk_font("Corbel", "Identity", "Identity-H")),
            "`Corbel`.*all its glyphs",
        ),
        (pdf_of(form={"XFA": {"stream": "<xdp/>"}}, catalog={"NeedsRendering": True}), "an XFA form"),
        (pdf_of(annotations=[FreeText(text="済", rect=(9, 9, 99, 50))]), "a note with '済'"),
        (pdf_of(annotations=[FreeText(text="w" * 20_000, rect=(1, 1, 2, 2))]), "a note of 20000 characters"),
        (
            pdf_of(**spelt_out("þ", "Wingdings-Regular")),
            "`Wingdings-Regular`.*all its glyphs",
        ),  # a ticked box
        (pdf_of(**spelt_out("\uf0fe", "Wingdings")), "`Wingdings`.*all its glyphs"),
        (pdf_of(size=(1e39, 5)), "its page 1 is inf by 5 points"),
        (pdf_of(CropBox=[400, 400, 500, 500]), "its page 1 is 0 by 0 points"),
    ],
    ids=[
        "a rare script",
        "a rare character",
        "glyph numbers",
        "XFA",
        "a note",
        "a long note",
        "Wingdings",
        "Wingdings as Word writes it",
        "an endless page",
        "a page that is cropped away",
    ],
)
def test_what_cannot_be_drawn_is_refused(data, message):
    with pytest.raises(InvalidRequest, match=message):
        drawn(data)


def test_text_that_needs_no_font_is_not_refused():
    runes = spelt_out("ᚠᚢ", "Futhark")
    assert not ink(drawn(pdf_of(f"3 Tr {runes['content']}", font=runes["font"]))).any()  # a scan's OCR layer
    drawings = {"Type": "/Font", "Subtype": "/Type3", "FontMatrix": [0.1, 0, 0, 0.1, 0, 0], "Widths": [10]}
    drawings |= {"FontBBox": [0, 0, 9, 9], "FirstChar": 65, "LastChar": 65}
    drawings |= {"Encoding": {"Differences": [65, "/g1"]}}
    drawings |= {"CharProcs": {"g1": {"stream": "10 0 0 0 9 9 d1 0 0 9 9 re f"}}}
    standard = [
        {"Type": "/Font", "Subtype": "/Type1", "BaseFont": one} for one in ("/Symbol", "/ZapfDingbats")
    ]
    ligature = HELVETICA | {"Encoding": {"Differences": [65, "/fi", 102, "/space", 105, "/space"]}}
    assert ink(drawn(pdf_of(cjk_line("東") + cjk_line(" ") + cjk_line("\u3000"), font=JAPANESE))).any()
    for font in (drawings, ligature, *standard):
        assert ink(drawn(pdf_of("BT /F 30 Tf 10 20 Td (A\t\xa0 A) Tj ET", font=font))).any()


def test_a_page_copied_from_a_form_that_pypdf_filled_keeps_its_values():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf_of(annotations=[text_field("")], form={})))
    writer.update_page_form_field_values(writer.pages[0], {"name": "Ann Lee"})
    assert_same_ink(drawn(page_copied(bytes_of(writer))), drawn_by_poppler(page_copied(bytes_of(writer))))


@pytest.mark.parametrize(
    "field",
    [
        text_field("Ann Lee"),
        text_field("Ann Lee", **WRITTEN),
        WIDGET | WRITTEN | {"Parent": {"FT": "/Tx", "T": "name", "V": "Ann Lee", "DA": STYLE}},
    ],
    ids=["no appearance", "an appearance", "a child of its field"],
)
def test_a_field_is_drawn_in_its_form_and_on_a_copied_page(field):
    data = pdf_of(annotations=[field], form={})
    for file in (data, page_copied(data), pdf_of(annotations=[field], form={"XFA": {"stream": "<xdp/>"}})):
        assert_same_ink(drawn(file), drawn_by_poppler(data))
    assert not ink(drawn(page_copied(pdf_of(annotations=[field | {"F": 32}], form={})))).any()  # not for view


@pytest.mark.parametrize("state", ["Yes", "Off"])
def test_a_check_box_on_a_copied_page_keeps_its_state(state):
    wanted = drawn_by_poppler(
        pdf_of(annotations=[WIDGET | {"Subtype": "/Stamp", "AP": {"N": BOX["AP"]["N"][state]}}])
    )
    field, widget = {"FT": "/Btn", "T": "paid", "V": f"/{state}"}, WIDGET | {"AS": f"/{state}"}
    for one in (widget | BOX | field, widget | BOX | {"Parent": field}):
        assert_same_ink(drawn(page_copied(pdf_of(annotations=[one], form={}))), wanted)
    assert ink(drawn(page_copied(pdf_of(annotations=[widget | field], form={})))).any() == (state == "Yes")


@pytest.mark.parametrize(
    "mark",
    [
        MARK | {"Subtype": "/Line", "L": [12, 12, 200, 48]},
        MARK | {"Subtype": "/Polygon", "Vertices": [12, 12, 100, 48, 200, 12]},
        MARK | {"Subtype": "/PolyLine", "Vertices": [12, 12, 100, 48, 200, 12]},
        MARK | {"Subtype": "/Square"},
    ],
    ids=lambda mark: mark["Subtype"],
)
def test_a_mark_without_an_appearance_is_drawn(mark):
    assert_same_ink(drawn(pdf_of(annotations=[mark])), drawn_by_poppler(pdf_of(annotations=[mark])))


def test_a_note_or_a_stamp_without_an_appearance_shows_its_words():
    note = WIDGET | {"Subtype": "/FreeText", "Contents": "Approved", "DA": "0 g /Helv 12 Tf"}
    wanted = drawn_by_poppler(pdf_of(annotations=[note]))
    by_pypdf = FreeText(text="Approved", rect=WIDGET["Rect"], font_size="12pt")
    inside = (26, 26, 200, 94)  # Poppler's frame
    for one in (note, by_pypdf, WIDGET | {"Subtype": "/Stamp", "Name": "/Approved"}):
        assert_same_ink(drawn(pdf_of(annotations=[one])).crop(inside), wanted.crop(inside), slack=5)
    long = ink(drawn(pdf_of(annotations=[note | {"Contents": "WWWW " * 30 + "\r|"}])))
    assert np.diff(long.any(axis=1)).sum() // 2 >= 4  # lines
    assert long[np.flatnonzero(long.any(axis=1))[-1]].sum() <= 2  # the last holds only the bar


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_long_page_is_cut_between_its_lines(rotation):
    lines = "".join(f"BT /F 11 Tf 40 {y} Td (Line {y} of a long page) Tj ET\n" for y in range(9, 13990, 17))
    data = pdf_of(f"{lines} 30 0 2 14000 re f", (600, 14000), Rotate=rotation)
    pieces, most = pieces_of(data), check_page(Page(data, 0), 10**8)
    assert len(pieces) == 12 and all(one.width <= most[0] and one.height <= most[1] for one in pieces)
    marks = [np.rot90(ink(piece), rotation // 90)[:, 70:] for piece in pieces][:: -1 if rotation else 1]
    assert not any(one[[0, -1]].any() for one in marks)
    ours = np.concatenate(marks).any(axis=1)
    wanted = np.rot90(ink(drawn_by_poppler(data)), rotation // 90)[:, 70:].any(axis=1)
    assert {one.shape[1] for one in marks} == {1200 - 70} and len(ours) == len(wanted) == 28000
    assert np.diff(ours).sum() == np.diff(wanted).sum() and (ours == wanted).mean() > 0.9


def test_pieces_overlap_where_there_is_no_gap():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4000, 100), np.uint8))
    noise.save(buffer := io.BytesIO(), "PDF", resolution=144)
    first, second = (np.asarray(piece) for piece in pieces_of(buffer.getvalue()))
    assert len(first) == len(second) == 2125
    np.testing.assert_equal(first[-250:], second[:250])


@pytest.mark.parametrize("size", [(200, 1500), (2000, 800), (2384, 3370)], ids=["receipt", "table", "A0"])
def test_a_page_that_is_readable_whole_is_not_cut(size):
    assert page_numbers(pdf_of(size=size), 64, 10**8) == [(0, 0)]
