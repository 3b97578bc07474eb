"""Image models in transformers' code with M-RoPE, deep-stack features or bidirectional images."""

import io

import pytest
from PIL import Image

from despina import Engine, InvalidRequest, LoadError
from despina.engine.models.transformers import deepstack, media_rules
from despina.engine.models.transformers.media import HfVisionFamily
from tests.support.cases import NO_IMAGE, SQUARE, TALL, WIDE
from tests.support.document_models import DOCUMENT_MODELS
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Case

pytestmark = pytest.mark.device
CASES = [
    Case("What is this?", (SQUARE,), is_bare=True),
    Case("What is this?", (TALL,), is_bare=True),
    Case("Compare", (WIDE, SQUARE), is_bare=True),
    NO_IMAGE,
]
# These have a family of ours too. Each takes its pictures in another way.
WITH_OWN_FAMILY = ["qwen2_vl", "qwen3_vl", "gemma3"]
WITH_TEMPLATE = [name for name in DOCUMENT_MODELS if name != "got_ocr2"]
NUM_TOKENS = 6


@pytest.mark.parametrize("name", WITH_TEMPLATE + WITH_OWN_FAMILY)
def test_exact_in_a_batch_in_chunks_from_the_cache_and_after_a_preemption(name, tiny, oracle):
    harness = Harness(tiny(name), model_impl="transformers")
    assert isinstance(harness.family, HfVisionFamily)
    first, second = (oracle(name).answer(case, NUM_TOKENS).logprobs[0] for case in CASES[:2])
    assert (first - second).abs().max() > 0.05, "the image does not matter"
    harness.check(harness.new_core(), CASES, oracle(name), NUM_TOKENS)

    core = harness.new_core(1024, block_size=4, token_budget=23)
    for _ in range(2):
        harness.check(core, CASES, oracle(name), NUM_TOKENS)
    assert core.scheduler.counts.num_cached_tokens > 0

    core = harness.tight_core(CASES, block_size=2, prefix_caching=False)
    harness.check(core, CASES, oracle(name), NUM_TOKENS)
    assert core.scheduler.counts.num_preemptions > 0


def test_got_ocr2_gets_the_prompt_that_its_processor_writes(tiny, oracle, monkeypatch):
    harness = Harness(tiny("got_ocr2"))
    transformers = oracle("got_ocr2")

    def inputs(case):
        pages = [Image.open(io.BytesIO(data)).convert("RGB") for data in case.images]
        options = {"multi_page": len(pages) > 1, "format": "format" in case.text}
        return transformers.processor(pages, return_tensors="pt", **options)

    monkeypatch.setattr(transformers, "inputs", inputs)
    cases = [
        Case("", (SQUARE,)),
        Case(" OCR with format: ", (WIDE,)),
        Case(" OCR across multi pages: ", (TALL, SQUARE)),
    ]
    core = harness.new_core(token_budget=200)
    for _ in range(2):
        harness.check(core, cases, transformers, NUM_TOKENS)
    assert core.scheduler.counts.num_cached_tokens > 0
    core = harness.tight_core(cases, block_size=2, prefix_caching=False)
    harness.check(core, cases, transformers, NUM_TOKENS)
    assert core.scheduler.counts.num_preemptions > 0


def test_placeholders_are_inserted_with_their_marks_and_refused_where_the_model_needs_those(tiny, oracle):
    harness = Harness(tiny("glm_ocr"))
    templated = Case("<s><|user|>\nCompare<|assistant|>", CASES[2].images)
    assert harness.prompt(templated).token_ids == oracle("glm_ocr").answer(CASES[2], NUM_TOKENS).prompt_ids
    with pytest.raises(InvalidRequest, match="cannot give positions to this prompt's media"):
        harness.prompt(Case("<|image|><|image|>", (WIDE, SQUARE)))


def _shifted_by_one(rules, inputs, theirs=media_rules.MediaRules._position_shifts):
    return theirs(rules, inputs) + 1


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        (
            "glm_ocr",
            (media_rules.MediaRules, "_position_shifts", _shifted_by_one),
            "the positions in a prompt",
        ),
        ("qwen3_vl", (deepstack, "_add", lambda *_: None), "in a prompt with images, its logits"),
        ("gemma3", (media_rules, "picture_spans", lambda _: []), "through `attention_mask`"),
    ],
)
def test_the_proof_finds_a_fault(name, fault, cause, tiny, monkeypatch):
    monkeypatch.setattr(*fault)
    with pytest.raises(LoadError, match=f"{cause}.*to serve only text"):
        Engine(tiny(name), model_impl="transformers", **SMALL)
