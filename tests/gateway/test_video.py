"""SmolVLM2 with its real weights, on video and on a document, through Triton and OpenAI's client."""

import io
import shutil
import subprocess

import httpx
import numpy as np
import openai
import pytest
from PIL import Image

from tests.support.footage import as_hdr, document_of, ffmpeg, file_part, moving, turned, video_of, video_part
from tests.support.media import CAT, ROCKET, ROOT, file_of, turn
from tests.support.oracle import Case
from tests.support.pdfs import page_copied, pdf_of, spelt_out, text_field
from tests.support.server import DESPINA, Server, add_model, assert_responses_match, free_ports, wait_for

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "Describe the video."


def pan(photo):
    pixels = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((360, 240)))
    return [pixels[:, 2 * at : 320 + 2 * at] for at in range(15)]


FILM = video_of(pan(CAT) + pan(ROCKET))  # three seconds


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    repository = tmp_path_factory.mktemp("video")
    settings = {"model": SMOLVLM2, "dtype": "float32", "mm_processor_kwargs": {"do_image_splitting": False}}
    add_model(repository, "smolvlm2", settings)
    # A model folder of the first release. A folder comes before the hub.
    old = shutil.copytree(ROOT / "tests/released/version_1/model_repository/smolvlm", repository / "old")
    (old / "1/HuggingFaceTB").mkdir()
    (old / "1/HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(tiny("smolvlm"))
    (port,) = free_ports(1)
    with Server(repository, f"--openai-port={port}") as server:
        server.openai_url = f"http://127.0.0.1:{port}/v1"
        wait_for(lambda: httpx.get(f"{server.openai_url}/models").is_success, 10)
        yield server


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=served.openai_url, api_key="unused", max_retries=0, timeout=300) as client:
        yield client


def test_a_video_gives_transformers_tokens_by_every_way_in(served, client, oracle, tmp_path):
    message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
    prompt = oracle(SMOLVLM2).processor.apply_chat_template([message], add_generation_prompt=True)
    expected = oracle(SMOLVLM2).answer(Case(prompt, videos=(FILM,)), 20, ignore_eos=False)
    assert expected.prompt_ids.count(oracle(SMOLVLM2).processor.image_token_id) == 3 * 64
    for route in ("grpc", "generate"):
        responses = served.ask_by(route, "smolvlm2", Case(QUESTION, videos=(FILM,)), max_tokens=20)
        assert_responses_match(responses, expected)
    messages = [turn("user", video_part(FILM), QUESTION)]
    completion = client.chat.completions.create(model="smolvlm2", messages=messages, max_tokens=20)
    assert completion.choices[0].message.content == expected.text
    assert completion.usage.prompt_tokens == len(expected.prompt_ids)
    (path := tmp_path / "film.mp4").write_bytes(FILM)
    ask = [DESPINA, "ask", "--url", served.grpc_url, "--model", "smolvlm2", "--max-tokens", "20"]
    assert (
        subprocess.check_output([*ask, "--video", path, QUESTION], text=True).strip() == expected.text.strip()
    )


def test_a_pdfs_pages_reach_the_model(client):
    def ask(*parts):
        messages = [turn("user", *parts, "What animal is in the picture?")]
        return client.chat.completions.create(model="smolvlm2", messages=messages, max_tokens=12)

    one, two = (file_part(document_of(pages, "PDF")) for pages in ([CAT], [CAT, CAT]))
    answer = ask(two)
    assert "cat" in answer.choices[0].message.content.lower()
    assert answer.usage.prompt_tokens == ask(one, one).usage.prompt_tokens
    content = [
        {"type": "input_file", **two["file"]},
        {"type": "input_text", "text": "What animal is in the picture?"},
    ]
    response = client.responses.create(
        model="smolvlm2", input=[{"role": "user", "content": content}], max_output_tokens=12
    )
    assert response.output_text == answer.choices[0].message.content
    with pytest.raises(openai.BadRequestError, match=r"needs `file\.file_data`"):
        ask({"type": "file", "file": {"file_id": "file-1"}})


def test_a_mirrored_video_is_answered_as_ffmpegs_copy_of_it_is(served):
    def logprobs(film):
        (answer,) = served.ask_by("grpc", "old", Case("Why?", videos=(film,)), max_tokens=1)
        return answer["logprobs"]

    stored = ffmpeg(moving(10), "-c:v png", "mov")  # lossless
    mirrored = turned(stored, "mov", 0, hflip=True)
    assert logprobs(mirrored) == logprobs(ffmpeg(mirrored, "-c:v png", "mov")) != logprobs(stored)


def test_the_model_sees_orange_in_an_hdr_video(served):
    film = as_hdr(file_of(Image.new("RGB", (64, 64), (255, 128, 0))), "smpte2084")
    question = "What color is the screen? Answer with one word."
    (answer,) = served.ask("smolvlm2", text_input=question, video=[film], sampling={"max_tokens": 8})
    assert "orange" in answer["text_output"].lower()


def test_the_model_reads_a_page_that_was_copied_from_a_form(served):
    data = page_copied(pdf_of(annotations=[text_field("Marigold")], form={}))
    (answer,) = served.ask(
        "smolvlm2", text_input="What is written?", image=[data], sampling={"max_tokens": 12}
    )
    assert "Marigold" in answer["text_output"]
    with pytest.raises(Exception, match="image 0: the PDF does not embed its font `Futhark`"):
        served.ask("smolvlm2", text_input="Why?", image=[pdf_of(**spelt_out("ᚠᚢ", "Futhark"))])


def test_an_old_model_folder_gains_the_input_and_its_clients_notice_nothing(served):
    inputs = {tensor.name: tensor for tensor in served.client.get_model_config("old").config.input}
    assert inputs["video"].optional
    sampling = {"max_tokens": 2}
    (response,) = served.ask("old", text_input="What is <video>?", image=[CAT], sampling=sampling)
    assert response.keys() == {"text_output"} and response["text_output"].startswith("What is <video>?")
    assert served.ask("old", text_input="Why?", video=[FILM], sampling=sampling)[0]["text_output"]
