"""Video through Triton and OpenAI's client, to a tiny SmolVLM in a model folder of the first release."""

import subprocess

import openai

from tests.support.footage import ffmpeg, moving, turned, video_part
from tests.support.media import CAT, turn
from tests.support.oracle import Case
from tests.support.server import DESPINA, assert_responses_match

MODEL = "smolvlm"
QUESTION = "Describe the video."
FILM = moving(30)  # three seconds


def test_a_video_gives_transformers_tokens_by_every_way_in(server, oracle, tmp_path):
    prompt = f"<video>{QUESTION}"
    theirs = oracle("smolvlm")
    message = {"role": "user", "content": [{"type": "text", "text": prompt}]}
    wrapped = theirs.processor.apply_chat_template([message], add_generation_prompt=True)
    expected = theirs.answer(Case(wrapped, videos=(FILM,)), 20, ignore_eos=False)
    assert expected.prompt_ids.count(theirs.processor.image_token_id) == 3 * 4
    for route in ("grpc", "generate"):
        responses = server.ask_by(route, MODEL, Case(QUESTION, videos=(FILM,)), max_tokens=20)
        assert_responses_match(responses, expected)
    messages = [turn("user", video_part(FILM), QUESTION)]
    with openai.OpenAI(base_url=server.openai_url, api_key="unused", max_retries=0) as client:
        completion = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=20)
    assert completion.choices[0].message.content == expected.text
    assert completion.usage.prompt_tokens == len(expected.prompt_ids)
    (path := tmp_path / "film.mp4").write_bytes(FILM)
    ask = [DESPINA, "ask", "--url", server.grpc_url, "--model", MODEL, "--max-tokens", "20"]
    assert (
        subprocess.check_output([*ask, "--video", path, QUESTION]).decode().strip() == expected.text.strip()
    )


def test_a_mirrored_video_is_answered_as_ffmpegs_copy_of_it_is(server):
    def logprobs(film):
        (answer,) = server.ask_by(
            "grpc", MODEL, Case("Why?", videos=(film,)), max_tokens=1, skip_reading_prefix_cache=True
        )
        return answer["logprobs"]

    stored = ffmpeg(moving(10), "-c:v png", "mov")  # lossless
    mirrored = turned(stored, "mov", 0, hflip=True)
    assert logprobs(mirrored) == logprobs(ffmpeg(mirrored, "-c:v png", "mov")) != logprobs(stored)


def test_an_old_model_folder_gains_the_input_and_its_clients_notice_nothing(server):
    inputs = {tensor.name: tensor for tensor in server.client.get_model_config(MODEL).config.input}
    assert inputs["video"].optional
    sampling = {"max_tokens": 2}
    (response,) = server.ask(MODEL, text_input="What is <video>?", image=[CAT], sampling=sampling)
    assert response.keys() == {"text_output"} and response["text_output"].startswith("What is <video>?")
    assert server.ask(MODEL, text_input="Why?", video=[FILM], sampling=sampling)[0]["text_output"]
