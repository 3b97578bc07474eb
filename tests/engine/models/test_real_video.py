"""SmolVLM2 with its published weights and processor. Each frame or tile costs its tower seconds."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.footage import as_hdr, video_of
from tests.support.harness import Harness
from tests.support.media import CAT, ROCKET, file_of
from tests.support.oracle import Case
from tests.support.real_models import VISION_CASES

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def pan(photo):
    pixels = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((360, 240)))
    return [pixels[:, 2 * at : 320 + 2 * at] for at in range(15)]


@pytest.fixture(scope="module")
def harness():
    return Harness(SMOLVLM2)


@pytest.fixture(scope="module")
def question(oracle):
    content = [{"type": "video"}, {"type": "text", "text": "Describe the video."}]
    messages = [{"role": "user", "content": content}]
    return oracle(SMOLVLM2).processor.apply_chat_template(messages, add_generation_prompt=True)


def test_a_video_of_one_frame_gives_transformers_tokens(harness, oracle, question):
    case = Case(question, videos=(video_of(pan(CAT)[:10]),))
    harness.check(harness.new_core(), [case], oracle(SMOLVLM2), 10)


def test_several_frames_and_several_tiles_give_transformers_prompts(harness, oracle, question):
    theirs = oracle(SMOLVLM2)
    film = Case(question, videos=(video_of(pan(CAT) + pan(ROCKET)),))  # three seconds
    for case, num_pictures in [(film, 3), (VISION_CASES["tiled"], 5)]:
        expected = theirs.inputs(case)["input_ids"][0].tolist()
        assert expected.count(theirs.processor.image_token_id) == num_pictures * 64
        assert harness.prompt(case).token_ids == expected


def test_the_model_sees_orange_in_an_hdr_video(harness, oracle):
    film = as_hdr(file_of(Image.new("RGB", (64, 64), (255, 128, 0))), "smpte2084")
    case = Case("What color is the screen? Answer with one word.", videos=(film,))
    (answer,) = harness.run(harness.new_core(), [case], 4)
    assert "orange" in oracle(SMOLVLM2).tokenizer.decode(answer.token_ids).lower()
