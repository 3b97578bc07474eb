"""Image models in transformers' code with M-RoPE, deep-stack features or bidirectional images."""

import json
import shutil
from fractions import Fraction

import pytest

from despina import Engine, InvalidRequest, LoadError
from despina.engine.models.transformers import decoder, deepstack, media_rules, positions
from despina.engine.models.transformers.media import HfVisionFamily
from despina.engine.models.video import video_metadata
from despina.multimodal.video import VideoInfo
from tests.support.cases import NO_IMAGE, QWEN_IMAGE, SQUARE, TALL, WIDE
from tests.support.document_models import DOCUMENT_MODELS
from tests.support.footage import moving
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Case, assert_output_matches
from tests.support.sweep_media import EXACT, compare_media, try_media_model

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


def test_got_ocr2_gets_the_prompt_that_its_processor_writes(tiny, oracle):
    cases = [
        Case("", (SQUARE,)),
        Case(" OCR with format: ", (WIDE,)),
        Case(" OCR across multi pages: ", (TALL, SQUARE)),
    ]
    compare_media(Harness(tiny("got_ocr2")), oracle("got_ocr2"), cases)


def test_placeholders_are_inserted_with_their_marks_and_refused_where_the_model_needs_those(tiny, oracle):
    harness = Harness(tiny("glm_ocr"))
    templated = Case("<s><|user|>\nCompare<|assistant|>", CASES[2].images)
    assert harness.prompt(templated).token_ids == oracle("glm_ocr").answer(CASES[2], NUM_TOKENS).prompt_ids
    with pytest.raises(InvalidRequest, match="cannot give positions to this prompt's media"):
        harness.prompt(Case("<|image|><|image|>", (WIDE, SQUARE)))


@pytest.mark.parametrize(
    ("name", "image", "video"),
    [
        (
            "glm4v",
            "<|begin_of_image|><|image|><|end_of_image|>",
            "<|begin_of_video|><|video|><|end_of_video|>",
        ),
        ("muse_glimmer", "<|patch|>", "<|video|>"),
        ("qwen2_5_vl", QWEN_IMAGE, QWEN_IMAGE.replace("image_pad", "video_pad")),
        ("qwen3_vl", QWEN_IMAGE, QWEN_IMAGE.replace("image_pad", "video_pad")),
    ],
)
def test_a_video_gets_its_positions_from_the_models_code(name, image, video, tiny, oracle):
    videos = (moving(20), moving(35, 64, 96, seed=1))
    cases = [
        Case(f"{video}What happens?", videos=videos[:1], options={"fps": 2}),
        Case(f"In {video} or {image} or {video}?", (WIDE,), videos=videos, options={"num_frames": 4}),
    ]
    if name == "glm4v":  # for which transformers takes neither `num_frames` nor images beside a video
        cases[1] = Case(f"In {video} or {video}?", videos=videos, options={"fps": 2})
    compare_media(Harness(tiny(name), model_impl="transformers"), oracle(name), cases)


@pytest.mark.parametrize("name", ["muse_glimmer", "qwen3_vl"])
def test_a_videos_frames_are_those_that_transformers_takes(name, tiny):
    """Their samplers have a rate of their own, with a least and a greatest number of frames."""
    video = Harness(tiny(name), model_impl="transformers").family.video
    for num_frames, options in [(30, {}), (90_000, {}), (300, {"fps": 8})]:
        metadata = video_metadata(VideoInfo(num_frames, fps=Fraction(30), width=64, height=64))
        expected = video.processor.sample_frames(metadata, temporal_patch_size=2, **options).tolist()
        assert video.frame_indices(metadata, options) == expected
    assert len(video.frame_indices(metadata, {"fps": 8, "num_frames": 6})) == 6


def test_a_second_video_is_refused_where_the_processor_numbers_them(tmp_path):
    assert try_media_model("minicpmv4_6", tmp_path) == (EXACT, "with video")
    with pytest.raises(InvalidRequest, match="`video` has 2 items, but this model takes 1"):
        Harness(tmp_path).prompt(Case("Compare", videos=(moving(20), moving(20, seed=1))))


@pytest.mark.parametrize("name", ["hunyuan_vl", "granite_docling"])
def test_recorded_steps_keep_the_positions_and_take_the_features(name, tiny, oracle):
    with Engine(tiny(name), **SMALL) as engine:
        streams = [engine.stream(**case.request, max_tokens=6, logprobs=5, ignore_eos=True) for case in CASES]
        for case, stream in zip(CASES, streams, strict=True):
            assert_output_matches(stream.result(), oracle(name).answer(case, NUM_TOKENS))


def _with_axes_swapped(token_positions, shifts, num_axes):
    return positions.on_axes(token_positions, shifts[[0, 2, 1]], num_axes)


def _without_the_first(model, features):
    return deepstack.adding_features(model, [0 * features[0], *features[1:]])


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
        ("paddleocr_vl", (decoder, "on_axes", _with_axes_swapped), "in a prompt with images, its logits"),
        ("qwen3_vl", (deepstack, "_add", lambda *_: None), "in a prompt with images, its logits"),
        ("qwen3_omni_moe", (decoder, "adding_features", _without_the_first), "with images, its logits"),
        ("gemma3", (media_rules, "picture_spans", lambda _: []), "through `attention_mask`"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_proof_finds_a_fault(name, fault, cause, dtype, tiny, monkeypatch):
    settings = SMALL | {"model_impl": "transformers", "dtype": dtype}
    Harness(tiny(name), **settings)
    monkeypatch.setattr(*fault)
    with pytest.raises(LoadError, match=f"{cause}.*to serve only text"):
        Harness(tiny(name), **settings)


def test_kimi_takes_images_from_the_files_of_its_remote_code(tiny, oracle, tmp_path):
    folder = shutil.copytree(tiny("kimi_k25"), tmp_path / "kimi")
    config = json.loads((folder / "config.json").read_text())
    tower = config["vision_config"]
    for name in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"):
        tower[f"vt_{name}"] = tower.pop(name)
    for name in ("pos_emb_height", "pos_emb_width"):
        tower[f"init_{name}"] = tower.pop(name)
    tower["mm_hidden_size"] = config.pop("projection_hidden_size")
    config["media_placeholder_token_id"] = config.pop("image_token_id")
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").unlink()
    processor = {"auto_map": {"AutoProcessor": "kimi_k25_processor.KimiK25Processor"}}
    processor["media_proc_cfg"] = {"in_patch_limit": 64, "patch_size": 8, "patch_limit_on_one_side": 512}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    harness = Harness(folder)
    harness.check(harness.new_core(), CASES, oracle("kimi_k25"), NUM_TOKENS)
