"""PDFs for the tests, written by pypdf, and what Poppler draws of them."""

import io
import subprocess

import numpy as np
import pypdf
from PIL import Image, ImageFilter
from pypdf import generic

HELVETICA = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica", "Encoding": "/WinAnsiEncoding"}
STYLE = generic.TextStringObject("/F 20 Tf 0 g")  # of a field


def pdf_object(writer, value):
    """Convert Python's values. A string with a slash is a name, and a dict with a `stream` is a stream."""
    if isinstance(value, generic.PdfObject):
        return value
    if isinstance(value, dict):
        entries = {generic.NameObject(f"/{key}"): pdf_object(writer, one) for key, one in value.items()}
        if entries.pop("/stream", None) is None:
            return writer._add_object(generic.DictionaryObject(entries))
        stream = generic.DecodedStreamObject()
        stream.update(entries)
        stream.set_data(value["stream"].encode("latin-1"))
        return writer._add_object(stream)
    if isinstance(value, list):
        return generic.ArrayObject(pdf_object(writer, one) for one in value)
    if isinstance(value, str):
        return generic.NameObject(value) if value.startswith("/") else generic.TextStringObject(value)
    if isinstance(value, bool):
        return generic.BooleanObject(value)
    return generic.NumberObject(value) if isinstance(value, int) else generic.FloatObject(value)


def bytes_of(writer):
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def pdf_of(content="", size=(300, 60), font=HELVETICA, annotations=(), form=None, catalog=(), **entries):
    """One page, whose font is /F. With `form`, the entries of an AcroForm, the annotations are its fields."""
    writer = pypdf.PdfWriter()
    annotations = pdf_object(writer, list(annotations))
    resources = pdf_object(writer, {"Font": {"F": font}})
    page = {"Contents": {"stream": content}, "Resources": resources, "Annots": annotations, **entries}
    writer.add_blank_page(*size).update(pdf_object(writer, page).get_object())
    catalog = dict(catalog)
    if form is not None:
        catalog["AcroForm"] = {"Fields": annotations, "DR": resources, "DA": STYLE, **form}
    writer.root_object.update(pdf_object(writer, catalog).get_object())
    return bytes_of(writer)


def coloured_pages(sizes=((90, 70), (60, 90), (90, 70), (120, 60))):
    """A page of each size, with a box whose place and colour are its own."""
    writer = pypdf.PdfWriter()
    for number, size in enumerate(sizes):
        content = f"{number / 5} 0.2 0.7 rg {10 * number} 5 40 {20 + 8 * number} re f"
        writer.append(io.BytesIO(pdf_of(content, size)))
    return bytes_of(writer)


def page_copied(data):
    writer = pypdf.PdfWriter()
    writer.add_page(pypdf.PdfReader(io.BytesIO(data)).pages[0])
    return bytes_of(writer)


def drawn_by_poppler(data, dpi=144):
    command = ["pdftoppm", "-r", str(dpi), "-cropbox", "-singlefile", "-"]
    return Image.open(io.BytesIO(subprocess.run(command, input=data, capture_output=True, check=True).stdout))


def cjk_font(name, ordering, encoding):
    """A font of one of Adobe's character collections, which is named and not embedded."""
    descriptor = {
        "Type": "/FontDescriptor",
        "FontName": f"/{name}",
        "Flags": 4,
        "ItalicAngle": 0,
        "StemV": 80,
    }
    descriptor |= {"FontBBox": [0, -140, 1000, 860], "Ascent": 860, "Descent": -140, "CapHeight": 700}
    collection = {"Registry": "Adobe", "Ordering": ordering, "Supplement": 2}
    font = {"Type": "/Font", "BaseFont": f"/{name}"}
    glyphs = font | {"Subtype": "/CIDFontType0", "CIDSystemInfo": collection, "FontDescriptor": descriptor}
    return font | {"Subtype": "/Type0", "Encoding": f"/{encoding}", "DescendantFonts": [glyphs]}


def cjk_line(text):
    return f"BT /F 30 Tf 10 20 Td <{text.encode('utf-16-be').hex()}> Tj ET"


def spelt_out(text, name="Arial", subtype="TrueType"):
    """A line's content and its one-byte font, which is not embedded and has `text` as its encoding."""
    names = [f"/uni{ord(one):04X}" for one in text]
    font = {"Type": "/Font", "Subtype": f"/{subtype}", "BaseFont": f"/{name}"}
    font |= {"Encoding": {"BaseEncoding": "/WinAnsiEncoding", "Differences": [128, *names]}}
    font |= {"FirstChar": 128, "LastChar": 127 + len(text), "Widths": [750] * len(text)}
    font["FontDescriptor"] = {"Type": "/FontDescriptor", "FontName": f"/{name}", "Flags": 32}
    return {
        "content": f"BT /F 30 Tf 10 20 Td <{bytes(range(128, 128 + len(text))).hex()}> Tj ET",
        "font": font,
    }


def appearance(content, width=200, height=40):
    resources = {"Font": {"F": HELVETICA}}
    return {"Subtype": "/Form", "BBox": [0, 0, width, height], "Resources": resources, "stream": content}


def text_field(value, **entries):
    widget = {"Type": "/Annot", "Subtype": "/Widget", "Rect": [10, 10, 210, 50], "F": 4}
    return widget | {"FT": "/Tx", "T": "name", "DA": STYLE, "V": value} | entries


def ink(image):
    return np.asarray(image.convert("L")) < 190


def assert_same_ink(drawn, wanted, slack=3):
    """Each mark in one picture has one within `slack` pixels in the other. Renderers differ by that much."""
    assert drawn.size == wanted.size and ink(wanted).any()
    for one, other in ((drawn, wanted), (wanted, drawn)):
        near = ink(other.convert("L").filter(ImageFilter.MinFilter(2 * slack + 1)))
        assert near[ink(one)].mean() > 0.97


def nested_forms(num_levels):
    """A small file in which each form draws the one before ten times. PDFium keeps a copy for each use."""
    form = {"Subtype": "/Form", "BBox": [0, 0, 300, 60]}
    inner = form | {"stream": "0 0 9 9 re f"}
    for _ in range(num_levels):
        inner = form | {"Resources": {"XObject": {"X": inner}}, "stream": "/X Do " * 10}
    return pdf_of("/X Do", Resources={"XObject": {"X": inner}})


def slow_pdf(num_fills, num_pages=1):
    """Pages that take little memory, and some milliseconds for each of their translucent fills."""
    translucent = {"ExtGState": {"G": {"ca": 0.5, "BM": "/Hue"}}}
    data = pdf_of("/G gs " + "0 0 500 500 re f " * num_fills, size=(500, 500), Resources=translucent)
    writer = pypdf.PdfWriter()
    for _ in range(num_pages):
        writer.add_page(pypdf.PdfReader(io.BytesIO(data)).pages[0])
    return bytes_of(writer)
