"""Published weights through the real server, with the model repository that ships."""

import json
import subprocess
import sys

import pytest

from tests.support.media import CAT, ROOT
from tests.support.perf_analyzer import perf_analyzer
from tests.support.real_models import SMOLLM2, SMOLVLM, TEXT_CASES, VISION_CASES
from tests.support.server import DESPINA, assert_responses_match, text_of

ROUTES = ["grpc", "generate", "generate_stream"]


def check(server, route, model, case, expected, max_tokens):
    responses = server.ask_by(route, model, case, max_tokens=max_tokens)
    assert_responses_match(responses, expected)
    assert text_of(responses) == expected.text


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["one image", "no image"])  # tests/engine/models has the others
def test_smolvlm_gives_transformers_tokens(server, oracle, route, kind):
    case = VISION_CASES[kind]
    check(server, route, "smolvlm", case, oracle(SMOLVLM).answer(case, 10, ignore_eos=False), 10)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", TEXT_CASES)
def test_smollm2_gives_transformers_tokens(server, oracle, route, kind):
    case = TEXT_CASES[kind]
    check(server, route, "smollm2", case, oracle(SMOLLM2).answer(case, 10, ignore_eos=False), 10)


def test_only_the_stub_of_a_model_with_media_loads_torch(server):
    assert server.ask("smollm2", text_input="Hello", sampling={"max_tokens": 1})
    for model, has_media in (("smollm2", False), ("smolvlm", True)):
        (stub,) = server.stub_processes(model)
        assert any("libtorch" in mapping.path for mapping in stub.memory_maps()) == has_media


def test_a_bare_question_is_answered_and_the_answer_stops(server):
    responses = server.ask(
        "smolvlm", text_input="What animal is this?", image=[CAT], stream=True, return_finish_reason=True
    )
    assert "cat" in text_of(responses).lower()
    assert responses[-1]["finish_reason"] == "stop"


def run(*command, **options):
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=180, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_despina_ask(server):
    ask = [
        DESPINA,
        "ask",
        "--url",
        server.grpc_url,
        "What animal is this?",
        "--image",
        "samples/media/cat.jpg",
    ]
    assert run(*ask, "--model", "smolvlm") == "Cat.\n"
    for flags, cause in [
        ([], "choose a model with --model; ready: pipeline, smollm2, smolvlm, whisper"),
        (["--model=smolvlm", "--audio=samples/media/speech.wav"], "this model takes no `audio` input"),
        (["--image=missing.png"], "cannot read missing.png"),
    ]:
        refused = subprocess.run([*ask, *flags], cwd=ROOT, capture_output=True, text=True)
        assert refused.returncode == 1 and cause in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.parametrize("client", ["grpc", "http"])
def test_sample_clients(server, client):
    url = getattr(server, f"{client}_url")
    assert run(sys.executable, f"samples/{client}_client.py", "--url", url).strip() == "Cat."


def test_the_library_sample():
    assert run(sys.executable, "samples/library.py").strip() == "Cat."


def test_perf_analyzer_drives_the_model_with_an_image(server, tmp_path):
    data = json.loads((ROOT / "samples/perf_analyzer_image.json").read_text())
    assert data["data"][0]["image"]["content"]
    flags = ["-m", "smolvlm", "-u", server.grpc_url, "-i", "grpc", "--async", "--streaming"]
    for answer in perf_analyzer("image", flags, tmp_path):
        assert "Cat" in answer
