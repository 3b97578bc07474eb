import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu.against_generate import jobs_for
from benchmarks.gpu.shapes import write_checkpoint
from despina.engine.checkpoint import Checkpoint
from despina.engine.models.registry import load_family
from despina.engine.prompt import Question
from despina.engine.request_maker import prompt_builder
from despina.engine.sampling_params import SamplingParams
from despina.engine.settings import Settings
from despina.engine.sizing import Sizing
from tests.support.media import ROOT


def run(*command):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("DESPINA_OPS", "PYTEST_ADDOPTS")
    } | {"PYTHON": sys.executable}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_gpu_script_in_its_tiny_form():
    printed = run("ci/gpu.sh", "--cpu")
    assert "8 passed" in printed and re.search(r"Copy bandwidth: \d.*Matrix rate: \d", printed)
    assert re.findall(r"\(target (\d+)", printed) == ["75", "80", "60", "10", "5", "5", "5", "5"]


def test_the_gpu_script_measures_its_limits_in_tiny_form():
    assert re.findall(r"\(target (\d+)", run("ci/gpu.sh", "--cpu", "limits")) == ["75", "80", "60"]


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama", 8.0), ("paligemma", 2.9), ("pixtral", 12.7), ("fuyu", 9.4), ("mllama", 10.7)],
)
def test_the_gpu_targets_have_real_shapes_and_prompts(name, billions, tmp_path):
    settings = Settings(model=str(write_checkpoint(name, tmp_path, is_tiny=False)))
    family = load_family(Checkpoint.open(settings))
    assert Sizing.of(family, settings).weights / 2e9 == pytest.approx(billions, abs=0.06)
    job = jobs_for(name, is_tiny=False)[0]
    question = Question(job.text, [job.file] if job.media else [])
    (part,) = prompt_builder(family, settings).parts(question, SamplingParams(), 8192)
    sizes = [len(item.positions) for item in part.prompt.all_media]
    assert (
        sizes == {"llama": [], "paligemma": [256], "pixtral": [1024], "fuyu": [324], "mllama": [6404]}[name]
    )
    assert job.media or len(part.prompt.token_ids) == len(job.text) + 1


def test_the_readmes_first_command():
    assert "cat" in run("samples/demo.sh").partition("\n> ")[2].lower()
