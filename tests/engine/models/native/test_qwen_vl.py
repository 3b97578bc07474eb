import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from despina.engine.request import MediaItem
from despina.engine.runner.recorder import cuda_recorder
from despina.errors import InvalidRequest, LoadError
from tests.support.cases import CASES, SQUARE
from tests.support.checkpoints import edited_copy
from tests.support.harness import Harness, run_prompts
from tests.support.media import picture
from tests.support.oracle import Case, assert_matches
from tests.support.replays import counting, run_again
from tests.support.shapes import DEVICE

both = pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
TOKEN = 16 * 16  # pixels


@pytest.fixture(scope="module")
def harness(tiny):
    return cache(lambda name="qwen2_vl", **settings: Harness(tiny(name), **settings))


def num_tokens(harness, image, **options):
    (item,) = harness.prompt(Case("What?", (image,), options=options)).media
    return len(item.positions)


@pytest.mark.parametrize("fault", ["no shifts", "rows for columns", "none for the output"])
def test_wrong_positions_would_not_pass_for_right(fault, harness, oracle):
    case = CASES["qwen2_vl"][-1]
    prompt = harness().prompt(case)
    shifts = {
        "no shifts": None,
        "rows for columns": prompt.position_shifts[[0, 2, 1]],
        "none for the output": np.pad(prompt.position_shifts[:, :-1], [(0, 0), (0, 1)]),
    }[fault]
    (answer,) = run_prompts(harness().new_core(), [replace(prompt, position_shifts=shifts)], 12)
    with pytest.raises(AssertionError):
        assert_matches(answer.token_ids, answer.logprobs, oracle("qwen2_vl").answer(case, 12))


@pytest.mark.device
def test_a_replayed_step_reads_each_rows_own_shift(tiny, oracle, monkeypatch):
    if DEVICE.type == "cpu":  # the CPU's own ops keep what they derive from a step, so cannot replay it
        monkeypatch.setenv("DESPINA_OPS", "reference")
    harness, replays = Harness(tiny("qwen2_vl")), []
    record = cuda_recorder() if DEVICE.type == "cuda" else run_again
    core = harness.new_core(max_num_reqs=4)
    core.runner.capture_graphs(counting(record, replays))
    harness.check(core, CASES["qwen2_vl"][:3], oracle("qwen2_vl"), 3)  # three shifts, and a row of padding
    assert replays[-2:] == [3, 3]


@both
def test_tiny_and_thin_images_get_an_answer(name, harness, oracle):
    cases = [
        Case("What?", (picture(*size),), is_bare=True) for size in [(1, 1), (3, 600), (1100, 5), (1, 9000)]
    ]
    harness(name).check(harness(name).new_core(), cases[:2], oracle(name), 2)  # transformers refuses the rest
    for answer in harness(name).run(harness(name).new_core(), cases[2:], 2):
        assert (answer.failure, len(answer.token_ids)) == (None, 2)


def test_a_prompt_with_turns_gets_its_image_in_the_user_turn(harness):
    turns = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}Why?<|im_end|>\n"
    token_ids = harness().prompt(Case(turns.format(""), (SQUARE,))).token_ids
    image = f"<|vision_start|>{'<|image_pad|>' * 16}<|vision_end|>"
    assert harness().builder.tokenizer.decode(token_ids) == turns.format(image)


def test_the_resolution_follows_the_settings_and_the_context(harness, tiny):
    photo = picture(400, 400)
    assert num_tokens(harness(), photo) == 16  # the largest square within the checkpoint's 24
    assert num_tokens(harness(), photo, max_pixels=10 * TOKEN) == 9
    assert num_tokens(harness(), picture(8, 8), max_pixels=TOKEN) == 1  # under the checkpoint's least
    assert num_tokens(harness(max_model_len=20), photo) == 9
    assert (
        num_tokens(Harness(tiny("qwen2_vl"), mm_processor_kwargs={"max_pixels": 101 * TOKEN}), photo) == 100
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_pixels": 6145}, "`max_pixels` is 6145, over .* 6144"),
        ({"min_pixels": 6145}, "`min_pixels` is 6145, over .* 6144"),
        ({"min_pixels": 900, "max_pixels": 800}, "`min_pixels` is 900, over .* 800"),
        ({"max_pixels": 0}, "`max_pixels` cannot be 0"),
    ],
)
def test_a_resolution_past_the_limits_is_refused(options, cause, harness):
    with pytest.raises(InvalidRequest, match=cause):
        num_tokens(harness(), SQUARE, **options)


def test_rounding_up_never_makes_an_image_larger_than_the_largest(tiny):
    harness = Harness(tiny("qwen2_vl"), mm_processor_kwargs={"max_pixels": 225 * TOKEN})
    largest = harness.family.largest_item(harness.family.default_options(harness.settings))
    count = num_tokens(harness, picture(1000, 5), min_pixels=225 * TOKEN)
    assert 400 < count <= len(largest.token_ids)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.device
@both
def test_the_tower_makes_no_matrix_of_all_pairs_of_patches(name, harness):
    family = harness(name).family
    media = family.largest_item({"max_pixels": 64 * TOKEN})
    cache, failures = harness(name).new_core().runner.encoder_cache, {}
    with torch.inference_mode(), LargestTensor() as largest:
        cache.fetch([(0, MediaItem(b"key", media.inputs, media.embedding_offsets))], failures)
    num_patches = len(media.inputs["pixel_values"])
    assert not failures and num_patches < largest.size < num_patches**2


def test_sections_that_do_not_fill_a_head_are_refused(tiny, tmp_path):
    text_config = json.loads((tiny("qwen2_vl") / "config.json").read_text())["text_config"]
    text_config["rope_parameters"]["mrope_section"] = [2, 2, 3]
    with pytest.raises(LoadError, match=r"mrope_section.*6 frequencies"):
        Harness(
            edited_copy(tiny("qwen2_vl"), tmp_path, "config.json", text_config=text_config),
            model_impl="despina",
        )
