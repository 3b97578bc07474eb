"""What is particular to Gemma 4: images and audio in one prompt, and where an image's tokens look ahead."""

import pytest

from despina import Engine, InvalidRequest
from despina.engine.models.transformers.gemma4 import Gemma4
from tests.support.cases import CLIPS, GEMMA4_AUDIO_CASES, SCALES, SQUARE
from tests.support.harness import SMALL, Harness

pytestmark = pytest.mark.device


def test_each_modality_has_its_own_placeholders_limit_and_numbering(tiny):
    with Engine(tiny("gemma4_audio"), **SMALL, limit_mm_per_prompt={"audio": 1}) as engine:
        for request, message in [
            (
                {"text": "<|image|>", "images": [SQUARE], "audio": CLIPS[:1]},
                r"holds 0 <\|audio\|> placeholders",
            ),
            ({"text": "Why?", "images": [SQUARE], "audio": [SQUARE]}, "audio 0: "),
            (GEMMA4_AUDIO_CASES[0].request, "`audio` has 2 items, but `limit_mm_per_prompt` allows 1"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                engine.generate(**request)
    with Engine(tiny("gemma4"), **SMALL) as engine, pytest.raises(InvalidRequest, match="takes no `audio`"):
        engine.generate(**GEMMA4_AUDIO_CASES[2].request)


def test_a_causal_image_would_show(tiny, oracle, monkeypatch):
    monkeypatch.delattr(Gemma4, "assemble")
    harness = Harness(tiny("gemma4"))
    with pytest.raises(AssertionError):
        harness.check(harness.new_core(), SCALES[:1], oracle("gemma4"), 2)
