"""CLIP, SigLIP, ColPali and ColQwen through the library, against transformers."""

import io
import shutil
from contextlib import ExitStack
from functools import cache

import numpy as np
import pypdf
import pypdfium2
import pytest
from safetensors.torch import save_file

from despina import Engine
from despina.engine.inputs.media_processor import MediaProcessor
from despina.errors import InvalidRequest, LoadError
from tests.support.checkpoints import edited_copy
from tests.support.image_retrievers import LATE_INTERACTION, MAX_TOKENS, TWO_TOWERS, Retriever
from tests.support.media import picture, turn
from tests.support.pdfs import bytes_of, pdf_of

pytestmark = pytest.mark.usefixtures("shared_decoders")

SETTINGS = {"dtype": "float32", "limit_mm_per_prompt": {"image": 2}, "kv_cache_memory_bytes": 1 << 22}
MIXED = ["A red Cat, sitting.", picture(50, 70), "x", picture(90, 40, seed=1), "two dogs in the rain"]
TOLERANCE = 1e-4


def pdf_with(page_sizes):
    writer = pypdf.PdfWriter()
    for number, size in enumerate(page_sizes):
        content = f"{number / 5} 0.2 0.7 rg {10 * number} 5 40 {20 + 8 * number} re f"
        writer.append(io.BytesIO(pdf_of(content, size)))
    return bytes_of(writer)


PDF = pdf_with([(90, 70), (60, 90), (90, 70), (120, 60)])
PAGES = [page.render(scale=2).to_pil() for page in pypdfium2.PdfDocument(PDF)]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return cache(lambda name: Retriever(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def served(reference):
    with ExitStack() as engines:
        yield cache(lambda name: engines.enter_context(Engine(str(reference(name).folder), **SETTINGS)))


def assert_close(results, expected):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=TOLERANCE)


@pytest.mark.parametrize("name", TWO_TOWERS)
def test_texts_and_images_in_one_request_get_transformers_vectors(name, served, reference):
    assert_close(served(name).embed(MIXED), [reference(name).vector(given) for given in MIXED])


@pytest.mark.parametrize("name", ["clip", "old_wide_clip"])
def test_clip_pools_at_its_first_eos(name, served, reference):
    text = "a cat<|endoftext|> and more"
    assert_close(served(name).embed([text]), [reference(name).vector(text)])
    with pytest.raises(InvalidRequest, match="EOS token"):
        served(name).embed(["a cat"], add_special_tokens=False)


def test_siglip_fills_its_positions_and_is_padded_after_truncation(served, reference):
    engine = served("siglip")
    text = "abcdefg" * 10
    with pytest.raises(InvalidRequest, match="too long"):
        engine.embed([text])
    for limit, num_kept in [(-1, MAX_TOKENS - 1), (6, 5)]:
        wanted = reference("siglip").vector(text[:num_kept])
        assert_close(engine.embed([text], truncate_prompt_tokens=limit), [wanted])


@pytest.mark.parametrize("name", LATE_INTERACTION)
def test_queries_and_images_get_transformers_vectors_for_each_token(name, served, reference):
    assert_close(served(name).embed_tokens(MIXED), [reference(name).token_vectors(given) for given in MIXED])


@pytest.mark.parametrize("name", ["colpali", "colqwen2"])
def test_a_pdf_is_searched_as_pictures(name, served, reference):
    """It has more pages than `limit_mm_per_prompt` allows images."""
    model = reference(name)
    query = "Where is the blue box?"
    documents = [model.token_vectors(image) for image in [picture(50, 70), *PAGES]]
    wanted = [model.processor.score_retrieval([model.token_vectors(query)], [rows]) for rows in documents]
    wanted = np.concatenate(wanted)[:, 0]
    np.testing.assert_allclose(served(name).score(query, [picture(50, 70), PDF]), wanted, atol=1e-3)
    ranked = {entry.index: entry for entry in served(name).rerank(query, [picture(50, 70), PDF])}
    assert ranked[1].page == wanted[1:].argmax() + 1


def test_a_truncated_query_keeps_its_augmentation_tokens(served, reference):
    wanted = reference("colpali").token_vectors("xyz")
    assert_close(served("colpali").embed_tokens(["xyz" * 9], truncate_prompt_tokens=len(wanted)), [wanted])


def test_a_long_page_is_one_result(served, reference):
    document = pdf_with([(100, 3072), (90, 70)])
    long_page, usual_page = pypdfium2.PdfDocument(document)
    images = [long_page.render(scale=1).to_pil(), usual_page.render(scale=2).to_pil()]
    assert_close(served("siglip").embed([document]), [reference("siglip").vector(page) for page in images])


def test_pages_are_drawn_only_as_they_are_needed(served, monkeypatch):
    """A query may have one page, so the second is the last that is drawn."""
    drawn = []
    process = MediaProcessor.process

    def recording(self, family, key, page):
        drawn.append(page.number)
        return process(self, family, key, page)

    monkeypatch.setattr(MediaProcessor, "process", recording)
    with pytest.raises(InvalidRequest, match="several pages"):
        served("clip").score(PDF, ["a text"])
    assert drawn == [0, 1]


def test_one_message_stands_for_its_text_or_its_image(served, reference):
    """That is how vLLM's clients send an image."""
    items = [{"messages": [turn("user", picture(50, 70), "")]}, {"messages": [turn("user", "a cat")]}]
    wanted = [reference("siglip").vector(given) for given in (picture(50, 70), "a cat")]
    assert_close(served("siglip").embed(items), wanted)


@pytest.mark.parametrize(
    ("item", "options", "cause"),
    [
        ({"text": "a cat", "images": [picture(50, 70)]}, {}, "a text or an image, and not both"),
        ({"messages": [turn("user", picture(50, 70), "a cat")]}, {}, "a text or an image, and not both"),
        (picture(50, 70), {"prompt": "a cat"}, "no `prompt` with an image"),
        ({"images": [picture(50, 70)] * 2}, {}, "one image at a time"),
        ({"messages": [turn("user", "a"), turn("assistant", "b")]}, {}, "no conversation"),
        ({"text": "a", "messages": [turn("user", "a")]}, {}, "whole input"),
        ({"text": "a", "add_generation_prompt": True}, {}, "need `messages`"),
        (b"%PDF-1.7 and no more", {}, "the PDF is broken"),
    ],
    ids=range(8),
)
def test_what_a_model_of_lone_images_cannot_read_is_refused(item, options, cause, served):
    with pytest.raises(InvalidRequest, match=rf"input\[1\].*{cause}"):
        served("clip").embed(["fine", item], **options)


@pytest.mark.parametrize(("name", "ability"), [("clip", "embed an input"), ("colqwen2", "embed each token")])
def test_asking_to_generate_says_what_it_can_do(name, ability, served):
    with pytest.raises(InvalidRequest, match=ability):
        list(served(name).stream("Hello"))


def test_colpali_loads_under_the_names_that_it_was_published_with(reference, tmp_path):
    model = reference("colpali")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    weights = {}
    for name, weight in model.model.state_dict().items():
        name = name.replace("language_model.", "language_model.model.")
        weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weight
    weights["vlm.language_model.lm_head.weight"] = model.model.vlm.get_input_embeddings().weight.clone()
    save_file(weights, tmp_path / "model.safetensors")
    with Engine(str(tmp_path), **SETTINGS) as engine:
        assert_close(engine.embed_tokens(MIXED[:2]), [model.token_vectors(given) for given in MIXED[:2]])


def test_naflex_is_refused_by_name(reference, tmp_path):
    changes = {"model_type": "siglip2", "architectures": ["Siglip2Model"]}
    with pytest.raises(LoadError, match="NaFlex"):
        Engine(str(edited_copy(reference("siglip").folder, tmp_path, "config.json", **changes)))
