"""How CLIP, SigLIP, ColPali and ColQwen read their inputs: long texts, PDFs and messages."""

import shutil
from contextlib import ExitStack
from functools import cache

import numpy as np
import pypdfium2
import pytest
from safetensors.torch import save_file

from despina import Engine
from despina.engine.inputs.media_processor import MediaProcessor
from despina.errors import InvalidRequest, LoadError
from tests.support.checkpoints import edited_copy
from tests.support.image_retrievers import MAX_TOKENS, MIXED, Retriever
from tests.support.media import picture, turn
from tests.support.module_checkpoints import module_list, recipe_of, write_files
from tests.support.pdfs import coloured_pages

pytestmark = pytest.mark.usefixtures("shared_decoders")

SETTINGS = {"dtype": "float32", "limit_mm_per_prompt": {"image": 2}, "kv_cache_memory_bytes": 1 << 22}
TOLERANCE = 1e-4
PDF = coloured_pages()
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
    document = coloured_pages([(100, 3072), (90, 70)])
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


@pytest.mark.parametrize(
    ("name", "decoder", "head"),
    [
        ("colpali", "language_model.model.", "vlm.language_model.lm_head"),
        ("colqwen2", "model.", "vlm.lm_head"),
    ],
)
def test_weights_load_under_the_names_of_transformers_4(name, decoder, head, reference, tmp_path):
    model = reference(name)
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    weights = {f"{head}.weight": model.model.vlm.get_input_embeddings().weight.clone()}
    for path, weight in model.model.state_dict().items():
        old_path = path.replace("language_model.", decoder)
        weights[old_path.replace("vision_tower.", "vision_tower.vision_model.")] = weight
    save_file(weights, tmp_path / "model.safetensors")
    with Engine(str(tmp_path), **SETTINGS) as engine:
        assert_close(engine.embed_tokens(MIXED[:2]), [model.token_vectors(given) for given in MIXED[:2]])


def test_sentence_transformers_first_clip_module_has_the_model_in_a_subfolder(reference, tmp_path):
    model = reference("old_wide_clip")
    shutil.copytree(model.folder, tmp_path / "0_CLIPModel")
    (module,) = module_list("CLIPModel")
    write_files(tmp_path, {"modules.json": [module | {"path": "0_CLIPModel"}]})
    with Engine(str(tmp_path), **SETTINGS) as engine:
        vectors = engine.embed(MIXED[:2])
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    assert not np.allclose(lengths, 1)
    assert_close(vectors / lengths, [model.vector(given) for given in MIXED[:2]])


def test_sentence_transformers_retrieval_task_keeps_the_retrievers_own_recipe(reference, tmp_path):
    folder = reference("colpali").folder
    entry = {"method": "forward", "method_output_name": "embeddings"}
    files = {
        "modules.json": module_list("Transformer", "MultiVectorMask"),
        "1_MultiVectorMask/config.json": {"skiplist_words": [], "skiplist_tasks": ["document"]},
        "sentence_bert_config.json": {
            "transformer_task": "retrieval",
            "modality_config": {"text": entry, "image": entry},
            "module_output_name": "token_embeddings",
        },
    }
    saved = write_files(shutil.copytree(folder, tmp_path / "model"), files)
    assert recipe_of(saved) == recipe_of(folder)


def test_naflex_is_refused_by_name(reference, tmp_path):
    changes = {"model_type": "siglip2", "architectures": ["Siglip2Model"]}
    with pytest.raises(LoadError, match="NaFlex"):
        Engine(str(edited_copy(reference("siglip").folder, tmp_path, "config.json", **changes)))


def test_the_first_siglips_tokenizer_is_read_from_its_json_file(reference, tmp_path):
    """The checkpoint names a class that needs sentencepiece, and that drops all punctuation."""
    model = reference("siglip")
    edited_copy(model.folder, tmp_path, "tokenizer_config.json", tokenizer_class="SiglipTokenizer")
    with Engine(str(tmp_path), **SETTINGS) as engine:
        assert_close(engine.embed(["Cats and/or <dogs>!"]), [model.vector("cats andor dogs")])
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match=r"no tokenizer\.json; set `tokenizer`"):
        Engine(str(tmp_path), **SETTINGS)
