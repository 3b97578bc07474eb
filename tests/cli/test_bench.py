"""`despina bench` through the real server."""

import json
import subprocess

import pytest
from PIL import Image

from despina.bench.workload import Workload, read_prompts
from tests.support.server import DESPINA, free_ports


def bench(*flags):
    return subprocess.run([DESPINA, "bench", *map(str, flags)], capture_output=True, text=True, timeout=120)


@pytest.fixture
def measure(server, tmp_path):
    def measure(*flags):
        where = ["--url", server.grpc_url, "--model", "tiny", "--json", tmp_path / "run.json"]
        finished = bench(*where, "--input-tokens=2-4", "--output-tokens=5-20", "--requests=6", *flags)
        assert (tmp_path / "run.json").exists(), finished.stderr
        return finished, json.loads((tmp_path / "run.json").read_text())

    return measure


def test_text_is_counted_to_the_token_and_drawn(measure, tmp_path):
    finished, figures = measure("--concurrency=3", "--seed=4", "--plot", tmp_path / "run.png")
    wanted = sum(job.max_tokens for job in Workload((2, 4), (5, 20), seed=4).jobs(7)[1:])
    assert (finished.returncode, figures["failed"], figures["output_tokens"]) == (0, 0, wanted)
    assert 0 < figures["first_token_ms"]["p50"] <= figures["request_ms"]["max"] <= 1000 * figures["seconds"]
    assert f"{figures['tokens_per_second']:,.1f} tok/s" in finished.stdout and "measuring" in finished.stderr
    assert len(Image.open(tmp_path / "run.png").getcolors(1 << 16)) > 10


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.txt", "\ufeffabc\r\n\r\nd\u2028é\r\n"),
        ("own.jsonl", '{"prompt": "abc", "id": 1}\n{"prompt": "d\u2028é"}'),
    ],
)
def test_prompts_come_from_a_file(name, content, measure, tmp_path):
    (file := tmp_path / name).write_bytes(content.encode())
    assert [job.text for job in Workload().jobs(3, read_prompts(file))] == ["abc", "d\u2028é", "abc"]
    finished, figures = measure("--prompts", file)
    assert finished.returncode == 0 and 3 * (3 + 6) <= figures["input_tokens"] <= 3 * (
        4 + 7
    )  # a token for a byte


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n", "no prompts"), (b'{"prompt": "a"}\n{}', "line 2"), (b"\xff\xfea", "UTF-8")]
)
def test_a_bad_file_of_prompts_is_named(content, cause, tmp_path):
    (file := tmp_path / "own.jsonl").write_bytes(content)
    finished = bench("--prompts", file)
    assert finished.returncode == 1 and cause in finished.stderr and "Traceback" not in finished.stderr


def test_images_reach_the_model_at_a_rate(measure):
    flags = ["--rate=50", "--media=image", "--same-media", "--image-size=40x30", "--input-tokens=0"]
    finished, figures = measure(*flags)  # with no text, a request without its image would be refused
    assert (finished.returncode, figures["failed"]) == (0, 0) and figures["input_tokens"] > 0


def test_refusals_are_counted_with_their_cause(measure):
    finished, figures = measure("--media=audio", "--warm-up=0", "--concurrency=2")
    ((cause, count),) = figures["errors"].items()
    assert "takes no `audio` input" in cause and cause in finished.stdout
    assert (finished.returncode, count, figures["tokens_per_second"]) == (1, 6, 0)


def test_mistakes_get_a_message_and_no_traceback(server):
    closed = f"127.0.0.1:{free_ports(1)[0]}"
    for flags, message in [
        (["--url", server.grpc_url, "--model=other"], "choose a model with --model; ready: "),
        (["--url", closed], "no Triton answers gRPC at"),
        (["--url", f"http://{closed}"], "no server answers at"),
        (["--url", f"http://{server.http_url}"], "gave no list (HTTP 40"),
        (["--url", closed, "--output-tokens=9-3"], "9-3 is not N or LOW-HIGH"),
        (["--url", closed, "--rate=0"], "0 is not above 0"),
        (["--url", closed, "--same-media"], "--same-media needs --media"),
        (["--url", closed, "--json=nowhere/run.json"], "nowhere is not a folder"),
    ]:
        finished = bench(*flags)
        assert finished.returncode and message in finished.stderr and "Traceback" not in finished.stderr
