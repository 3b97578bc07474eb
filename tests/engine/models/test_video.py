"""Video, against transformers' reader, processors and models."""

import json

import numpy as np
import pytest

from despina import Engine, InvalidRequest
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from tests.engine.inputs.test_prompt import new_builder
from tests.support.cases import QWEN_IMAGE, SQUARE, WIDE
from tests.support.footage import moving, video_part
from tests.support.harness import SMALL, Harness
from tests.support.media import turn
from tests.support.oracle import Case, assert_output_matches

pytestmark = pytest.mark.device
SHORT, LONG, SLOW = moving(20), moving(35, 64, 96, seed=1), moving(9, 48, 48, fps=1, seed=2)
QWEN_VIDEO = QWEN_IMAGE.replace("image_pad", "video_pad")
QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]


def cases_for(image, video):
    return [
        Case(f"{video}What happens?", videos=(SHORT,), options={"fps": 2}),
        Case(f"{video}What happens?", videos=(LONG,), options={"num_frames": 3}),
        Case(f"In {video} or {image} or {video}?", (WIDE,), videos=(SLOW, SHORT), options={"num_frames": 4}),
    ]


def check_every_way(harness, cases, oracle):
    first, second = (oracle.answer(case, 5).logprobs[0] for case in cases[:2])
    assert (first - second).abs().max() > 0.05
    harness.check(harness.new_core(), cases, oracle, 5)
    core = harness.new_core(1024, block_size=4, token_budget=29)
    for _ in range(2):
        harness.check(core, cases, oracle, 5)
    assert core.scheduler.counts.num_cached_tokens > 0


@pytest.mark.parametrize("name", QWEN)
def test_qwen_is_exact(name, tiny, oracle):
    odd = Case(f"{QWEN_VIDEO}And here?", videos=(SLOW,), options={"fps": 0.7})
    check_every_way(Harness(tiny(name)), [*cases_for(QWEN_IMAGE, QWEN_VIDEO), odd], oracle(name))


@pytest.mark.parametrize(
    ("name", "image", "video"),
    [
        ("smolvlm", None, "<video>"),
        ("internvl", "<IMG_CONTEXT>", "<video>"),
        ("llava_onevision", "<image>", "<video>"),
        ("gemma4", "<|image|>", "<|video|>"),
        ("gemma4_audio", "<|image|>", "<|video|>"),
        ("gemma4_unified", "<|image|>", "<|video|>"),
    ],
)
def test_other_families_are_exact(name, image, video, tiny, oracle):
    _, *cases = cases_for(image, video)
    cases.insert(0, Case(f"Look: {video}then say", videos=(SLOW,), options={"num_frames": 2}))
    check_every_way(Harness(tiny(name)), cases if image else cases[:2], oracle(name))


def test_each_form_of_request_gives_the_same_prompt(tiny, oracle):
    case = Case(
        f"<|im_start|>user\n{QWEN_VIDEO}Why?<|im_end|>\n<|im_start|>assistant",
        videos=(SHORT,),
        options={"fps": 2},
    )
    expected = oracle("qwen2_5_vl").answer(case, 4)
    with Engine(tiny("qwen2_5_vl"), **SMALL) as engine:
        for request in (
            {"text": "Why?", "videos": [SHORT]},
            {"text": case.text, "videos": [SHORT]},
            {"text": case.text.replace(QWEN_VIDEO, ""), "videos": [SHORT]},
            {"messages": [turn("user", video_part(SHORT), "Why?")]},
        ):
            assert_output_matches(
                engine.generate(**request, max_tokens=4, logprobs=2, ignore_eos=True), expected
            )


def prompt_of(builder, text="Why?", options=None, **media):
    (child,) = builder.build(RawInput(text, **media), SamplingParams(mm_processor_kwargs=options or {}), 4096)
    return child.prompt


def test_a_placeholder_that_is_no_token_stays_text_for_a_user(tiny):
    builder = new_builder(tiny("smolvlm"))
    for media in ({"images": [SQUARE]}, {}):
        assert "<video> in HTML" in builder.tokenizer.decode(
            prompt_of(builder, "<video> in HTML", **media).token_ids
        )
    messages = json.dumps([turn("user", SQUARE, video_part(SHORT), "<video> in HTML")]).encode()
    prompt = prompt_of(builder, "", messages=messages)
    text = builder.tokenizer.decode(prompt.token_ids)
    assert text.count("Frame from") == len(prompt.media) - 1 == 2 and "\n\n<video> in HTML" in text
    assert all(
        prompt.token_ids[at] == builder.tokenizer.token_id("<image>")
        for one in prompt.media
        for at in one.positions
    )


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "internvl"])
def test_any_short_video_and_any_count_of_frames_work(name, tiny):
    builder = new_builder(tiny(name))
    for count in (1, 2, 3, 5):
        for options in (
            {},
            {"num_frames": 1},
            {"num_frames": 3},
            {"num_frames": 50},
            {"fps": 0.01},
            {"fps": 99},
        ):
            assert prompt_of(builder, options=options, videos=[moving(count, 32, 32)]).media


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_long_video_keeps_to_half_the_context(name, tiny):
    prompt = prompt_of(new_builder(tiny(name), max_model_len=40), videos=[moving(8, 96, 96, fps=1)])
    assert [len(item.positions) for item in prompt.media] == [4] * 4  # and not 9, as its own size gives


def test_limits_on_frames_and_pixels(tiny):
    builder = new_builder(
        tiny("qwen2_5_vl"), max_video_frames=6, max_video_seconds=10, max_image_pixels=6 * 32 * 32
    )
    prompt = prompt_of(builder, videos=[SLOW])  # thinned to six frames, and scaled down
    assert [len(item.positions) for item in prompt.media] == [4] * 3
    for request, message in [
        (
            {"videos": [SLOW], "options": {"fps": 1}},
            r"video 0: .* 8 frames, over the limit of 6 \(`max_video_frames`",
        ),
        ({"videos": [SLOW, moving(12, 32, 32, fps=1)]}, "video 1: the video lasts .*over the limit of 10 s"),
        ({"videos": [SLOW], "options": {"fps": 0}}, "`fps` cannot be 0"),
        ({"videos": [SLOW] * 2, "text": QWEN_VIDEO}, "holds 1 .* placeholders, but `video` has 2 items"),
        ({"videos": [SQUARE]}, "video 0: this is not a whole video file"),
        ({"images": [SLOW]}, "send it as a video"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            prompt_of(builder, **request)


def test_video_is_off_where_images_are_or_the_model_has_none(tiny):
    for name, limits in (
        ("llava", {}),
        ("idefics3", {}),
        ("smolvlm", {"image": 0}),
        ("smolvlm", {"video": 0}),
    ):
        with pytest.raises(InvalidRequest, match="takes no `video` input"):
            prompt_of(new_builder(tiny(name), limit_mm_per_prompt=limits), videos=[SHORT])
    builder = new_builder(tiny("smolvlm"), limit_mm_per_prompt={"image": 0, "video": 1})
    assert prompt_of(builder, videos=[SHORT]).media


def test_defaults_for_frames_leave_images_alone(tiny):
    plain, sparse = (new_builder(tiny("smolvlm"), mm_processor_kwargs=own) for own in ({}, {"num_frames": 1}))
    assert len(prompt_of(sparse, videos=[SLOW]).media) == 1 < len(prompt_of(plain, videos=[SLOW]).media)
    one, other = (
        prompt_of(builder, images=[SQUARE]).media[0].inputs["pixel_values"] for builder in (plain, sparse)
    )
    np.testing.assert_array_equal(one, other)
