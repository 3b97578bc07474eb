"""Vision and audio models in transformers' code, against transformers."""

import pytest

from despina import Engine, InvalidRequest, LoadError
from despina.engine.models.transformers.media import HfMediaFamily
from tests.support.cases import CLIPS, NO_IMAGE, SCALES, SHAPES, SQUARE, TALL, WIDE
from tests.support.harness import SMALL, Harness
from tests.support.hf_media_models import VISION_MODELS
from tests.support.oracle import Case, assert_output_matches

pytestmark = pytest.mark.device
TWO_IMAGES = Case("Compare", (WIDE, SQUARE), is_bare=True)


def check_every_way(harness, cases, oracle, in_chunks=True):
    assert isinstance(harness.family, HfMediaFamily)
    assert (
        oracle.answer(cases[0], 6).logprobs[0] - oracle.answer(cases[1], 6).logprobs[0]
    ).abs().max() > 0.05
    harness.check(harness.new_core(), cases, oracle, 6)
    if not in_chunks:
        return
    core = harness.new_core(1024, block_size=4, token_budget=13)
    for _ in range(2):
        harness.check(core, cases, oracle, 6)
    assert core.scheduler.counts.num_cached_tokens > 0


@pytest.mark.parametrize("name", VISION_MODELS)
def test_vision_models_are_exact(name, tiny, oracle):
    several = [] if name == "llava_onevision" else [TWO_IMAGES]
    other = Case(SCALES[0].text, (TALL,), is_bare=True)
    cases = [SCALES[0], other, SHAPES[0], *several, NO_IMAGE]
    # Chunks and the prefix cache meet only the embeddings, whichever tower has made them.
    check_every_way(Harness(tiny(name)), cases, oracle(name), in_chunks=name in ("llava_next", "mistral3"))


def test_an_audio_model_is_exact(tiny, oracle):
    cases = [Case("What is this?", audio=(clip,), is_bare=True) for clip in CLIPS] + [Case("no sound")]
    check_every_way(Harness(tiny("audioflamingo3")), cases, oracle("audioflamingo3"))


def test_a_processor_that_treats_several_images_otherwise_gets_one(tiny, oracle):
    with Engine(tiny("llava_onevision"), **SMALL) as engine:
        output = engine.generate(**SHAPES[0].request, max_tokens=4, logprobs=2, ignore_eos=True)
        assert_output_matches(output, oracle("llava_onevision").answer(SHAPES[0], 4))
        with pytest.raises(InvalidRequest, match="this model takes 1 in a prompt"):
            engine.generate(**TWO_IMAGES.request)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mllama", "it has cross-attention"),
        ("whisper", "it has cross-attention"),
    ],
)
def test_media_that_do_more_than_replace_tokens_are_refused(name, cause, tiny):
    with pytest.raises(LoadError, match=f"cannot run on a paged KV cache.*({cause})"):
        Engine(tiny(name), model_impl="transformers", **SMALL)
