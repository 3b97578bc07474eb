"""Odd shapes, the limits that are settings, and the memory of images being decoded."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from despina import EngineError, InvalidRequest
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.multimodal.budget import Budget
from tests.engine.inputs.test_prompt import build, new_builder
from tests.support.cases import CLIPS, SQUARE
from tests.support.checkpoints import VISION_MODELS
from tests.support.media import ROOT, picture, png_header

pytestmark = pytest.mark.usefixtures("shared_decoders")


def parts(builder, text="", context_length=10**5, **media):
    return list(builder.build(RawInput(text, **media), SamplingParams(), context_length))


@pytest.mark.parametrize("name", VISION_MODELS)
def test_each_family_takes_any_shape(tiny, name):
    builder = new_builder(tiny(name))
    for size in [(1, 1), (3, 3), (1100, 5), (5, 1100), (5000, 1)]:
        (prompt,) = [part.prompt for part in parts(builder, "Why?", images=[picture(*size)])]
        (item,) = prompt.cross.media if prompt.cross else prompt.media
        assert len(item.positions) > 0


def test_a_sliver_that_the_processor_would_blow_up_is_refused(tiny):
    with pytest.raises(InvalidRequest, match="would scale it to 1024000000 pixels, over the limit"):
        parts(new_builder(tiny("llava")), images=[png_header(10**6, 1)])


@pytest.mark.parametrize("name", ["whisper", "qwen2_audio"])
def test_the_audio_limit_is_a_setting(tiny, name):
    builder = new_builder(tiny(name), max_audio_seconds=2)
    with pytest.raises(InvalidRequest, match=r"audio 1: the audio lasts 3\.00 s, over the limit of 2 s"):
        parts(builder, audio=CLIPS[:2])


def test_a_long_text_is_tokenised_only_until_the_context_is_full(tiny, monkeypatch):
    builder, lengths = new_builder(tiny("llama")), []
    encode = builder.tokenizer.encode
    monkeypatch.setattr(
        builder.tokenizer, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k)
    )
    with pytest.raises(InvalidRequest, match=r"has more than \d+ tokens.*holds 1000,"):
        parts(builder, "z" * 10**7, 1000)
    assert sum(lengths) < 10**5
    (part,) = parts(builder, "<pad>" * 30_000, 30_002)  # long, and it just fits
    builder.limits.check_prompt(part.prompt, 30_002)


def test_images_are_decoded_together_only_within_the_pixel_limit(tiny, monkeypatch):
    builder, meeting = new_builder(tiny("idefics3"), max_image_pixels=100), threading.Barrier(2)
    decode, met = builder._family.decode, []

    def decode_after_meeting(*arguments):
        try:
            meeting.wait(patience)
            met.append(True)
        except threading.BrokenBarrierError:
            met.append(False)
        return decode(*arguments)

    monkeypatch.setattr(builder._family, "decode", decode_after_meeting)
    with ThreadPoolExecutor(2) as pool:
        for height, patience in [(5, 60), (6, 0.5)]:  # noqa: B007
            list(pool.map(lambda image: build(builder, "", image), [picture(10, height, n) for n in (1, 2)]))
    assert met == [True, True, False, False]


def test_a_failure_gives_its_share_back():
    budget = Budget(5)
    with pytest.raises(KeyError), budget.reserve(5):
        raise KeyError
    assert budget._free == 5


def test_a_fault_that_quotes_the_input_is_logged_without_it(tiny, monkeypatch, caplog):
    builder, private = new_builder(tiny("llama")), "my diagnosis"
    monkeypatch.setattr(builder, "tokenize", lambda text, _: {}[text])
    with pytest.raises(EngineError, match=private):
        parts(builder, private)
    assert "KeyError" in caplog.text and "in _build" in caplog.text and private not in caplog.text


def test_only_a_request_with_a_url_may_wait_for_the_network(tiny):
    open_, closed = (new_builder(tiny("llama"), allowed_media_domains=hosts) for hosts in (["localhost"], []))
    for question in (
        RawInput("", [b"http://localhost/a"]),
        RawInput("", messages=b'{"url": "HTTPS:\\/\\/a"}'),
    ):
        assert open_.may_fetch(question) and not closed.may_fetch(question)
    assert not open_.may_fetch(RawInput("http://localhost", [SQUARE]))


def test_input_past_each_default_limit_costs_under_a_cpu_second_and_fits_a_memory_cap(tiny):
    models = ["--vision-model", tiny("smolvlm"), "--speech-model", tiny("whisper")]
    command = [sys.executable, ROOT / "benchmarks/input_costs.py", "refusals", *models]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (finished.returncode, finished.stdout.count(" MiB \n")) == (0, 23), (
        finished.stdout + finished.stderr
    )
