"""Models with experts or recurrent layers through the real server, its gateway, and two ranks."""

import httpx
import openai
import pytest

from tests.backend.test_ranks import TWO_RANKS, check
from tests.support.cases import GEMMA4_AUDIO_CASES, MIXER_CASES
from tests.support.harness import SMALL
from tests.support.media import turn
from tests.support.server import Server, free_ports, wait_for


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (port,) = free_ports(1)
    with Server(
        tmp_path_factory.mktemp("mixers"), "--model-control-mode=explicit", f"--openai-port={port}"
    ) as server:
        server.openai_url = f"http://127.0.0.1:{port}/v1"
        wait_for(lambda: httpx.get(f"{server.openai_url}/models").is_success, 10)
        yield server


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_an_image_question_through_triton_and_the_gateway(served, name, tiny, oracle):
    case = MIXER_CASES[name][0]
    with served.serving(name, tiny(name), SMALL | {"max_num_batched_tokens": 13}):
        check(served, name, MIXER_CASES[name], oracle(name))
        reply = openai.OpenAI(base_url=served.openai_url, api_key="none").chat.completions.create(
            model=name,
            messages=[turn("user", *case.images, case.text)],
            max_tokens=8,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
    expected = oracle(name).answer(case, 8)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected.text,
        len(expected.prompt_ids),
    )


def test_gemma4_takes_the_audio_input_beside_images(served, tiny, oracle):
    with served.serving("gemma4", tiny("gemma4_audio")) as model:
        check(served, model, GEMMA4_AUDIO_CASES, oracle("gemma4_audio"))


@pytest.mark.parametrize(
    ("name", "is_parallel"), [("qwen3_vl_moe", True), ("qwen3_5_moe", True), ("gpt_oss", False)]
)
def test_two_ranks(served, name, is_parallel, tiny, oracle):
    with served.serving(
        f"{name}_ranks", tiny(name), TWO_RANKS | {"enable_expert_parallel": is_parallel}
    ) as model:
        check(served, model, MIXER_CASES[name], oracle(name))
