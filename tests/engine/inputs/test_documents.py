"""A document's pages are images, in order."""

import base64
import io
import json
import sys

import numpy as np
import pypdf
import pytest
from PIL import Image, TiffImagePlugin

from despina import InvalidRequest
from despina.multimodal.documents import Page, check_page, decode_page, page_numbers
from tests.engine.inputs.test_prompt import new_builder
from tests.engine.models.test_video import prompt_of
from tests.support.cases import QWEN_IMAGE, SQUARE, TALL, WIDE
from tests.support.footage import document_of, file_part
from tests.support.media import file_of, turn
from tests.support.pdfs import pdf_of

pytestmark = pytest.mark.usefixtures("shared_decoders")

PAGES = [WIDE, TALL, SQUARE]
TIFF, PDF = document_of(PAGES, "TIFF"), document_of(PAGES, "PDF", resolution=144, quality=95)


def assert_same(prompt, expected):
    assert prompt.token_ids == expected.token_ids
    assert len({item.key for item in prompt.all_media}) >= len({item.key for item in expected.all_media})
    for item, wanted in zip(prompt.all_media, expected.all_media, strict=True):
        np.testing.assert_equal((item.inputs, item.positions), (wanted.inputs, wanted.positions))


def edited(change):
    writer, buffer = pypdf.PdfWriter(clone_from=io.BytesIO(PDF)), io.BytesIO()
    change(writer)
    writer.write(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "name",
    ["idefics3", "llava", "pixtral", "paligemma", "mllama", "gemma3", "qwen2_5_vl", "internvl", "gemma4"],
)
def test_a_tiff_is_read_as_its_pages_sent_one_by_one(name, tiny):
    builder = new_builder(tiny(name))
    assert_same(prompt_of(builder, images=[TALL, TIFF]), prompt_of(builder, images=[TALL, *PAGES]))


def test_one_placeholder_stands_for_all_the_pages(tiny):
    builder = new_builder(tiny("qwen2_5_vl"))
    whole = prompt_of(builder, f"See {QWEN_IMAGE} now", images=[TIFF])
    assert_same(whole, prompt_of(builder, f"See {QWEN_IMAGE * 3} now", images=PAGES))


def test_a_pdfs_pages_are_drawn_in_order_as_a_viewer_turns_them():
    data = edited(lambda writer: writer.pages[1].rotate(90))
    assert page_numbers(data, 64, 10**6) == [(0, 0), (1, 0), (2, 0)]
    for number, file in enumerate(PAGES):
        wanted = Image.open(io.BytesIO(file)).rotate(-90 * (number == 1), expand=True)
        drawn = decode_page(Page(data, number))
        assert check_page(Page(data, number), 10**6) == drawn.size == wanted.size
        assert np.abs(np.asarray(drawn, float) - np.asarray(wanted)).mean() < 15


def test_a_huge_page_is_drawn_smaller_and_a_blank_one_is_white():
    drawn = decode_page(Page(edited(lambda writer: writer.add_blank_page(14000, 7000)), 3))
    assert drawn.size == (3072, 1536) and drawn.getextrema() == ((255, 255),) * 3


def test_a_pdf_comes_as_an_image_or_as_a_file_part(tiny):
    builder, drawn = new_builder(tiny("llava")), [file_of(decode_page(Page(PDF, at))) for at in range(3)]
    expected = prompt_of(builder, images=drawn)
    for data in (PDF, base64.b64encode(b"Content-Type: application/pdf\r\n\r\n" + PDF)):
        assert_same(prompt_of(builder, images=[data]), expected)
    assert_same(
        prompt_of(builder, "", messages=json.dumps([turn("user", file_part(PDF), "Why?")]).encode()), expected
    )
    assert_same(
        prompt_of(builder, images=[edited(lambda one: one.encrypt("", "only the owner's"))]), expected
    )


def test_the_pieces_of_a_long_page_are_images_behind_one_placeholder(tiny):
    builder, data = new_builder(tiny("qwen2_5_vl")), pdf_of("0 0 m 300 2500 l S", (300, 2500))
    pieces = [file_of(decode_page(Page(data, 0, piece))) for piece in range(3)]
    expected = prompt_of(builder, f"See {QWEN_IMAGE * 3}", images=pieces)
    assert_same(prompt_of(builder, f"See {QWEN_IMAGE}", images=[data]), expected)


def test_animations_and_previews_give_one_image(tiny):
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as writer:
        for file, is_preview in ((TALL, 1), (SQUARE, 0), (WIDE, 1)):
            Image.open(io.BytesIO(file)).save(writer, "TIFF", tiffinfo={254: is_preview})
            writer.newFrame()
    builder = new_builder(tiny("llava"))
    assert_same(prompt_of(builder, images=[buffer.getvalue()]), prompt_of(builder, images=[SQUARE]))
    for format in ("GIF", "PNG", "WEBP", "MPO"):
        animation = document_of([SQUARE, file_of(Image.new("RGB", (96, 96)))], format)
        assert Image.open(io.BytesIO(animation)).n_frames == 2
        assert len(prompt_of(builder, images=[animation]).media) == 1


@pytest.mark.parametrize(
    ("name", "images", "message"),
    [
        ("llava", [PDF, SQUARE, TIFF], "image 0: it has more than 2 pages.*`limit_mm_per_prompt` allows 4"),
        ("llava", [TIFF, TIFF], "image 1: it has more than 1 pages.*`limit_mm_per_prompt` allows 4"),
        ("llava", [pdf_of(size=(600, 14000))], "more than 4 pages or pieces of long pages"),
        ("fuyu", [TIFF], "more than 1 pages.*this model takes 1"),
        ("llava", [edited(lambda writer: writer.encrypt("secret"))], "image 0: the PDF is locked"),
        ("llava", [PDF[: len(PDF) // 2]], "image 0: the PDF is broken"),
        ("llava", [b"%PDF-1.7\n"], "image 0: the PDF is broken"),
        (
            "llava",
            [TIFF[: len(TIFF) // 2]],
            "image 0: the TIFF points to a page 3, which is broken or cut off",
        ),
    ],
    ids=[
        "a PDF too many",
        "two TIFFs",
        "a long page",
        "one image only",
        "locked",
        "cut off",
        "only a header",
        "a cut-off TIFF",
    ],
)
def test_refusals(name, images, message, tiny):
    with pytest.raises(InvalidRequest, match=message):
        prompt_of(new_builder(tiny(name), limit_mm_per_prompt={"image": 4}), images=images)


def test_a_pdf_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InvalidRequest, match="`pdf` extra"):
        page_numbers(PDF, 1, 10**6)
