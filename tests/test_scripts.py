import json
import math
import os
import subprocess
import sys
import time
import venv
from importlib.metadata import distributions, version
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from benchmarks.gpu.against_generate import jobs_for
from benchmarks.gpu.shapes import write_checkpoint
from ci.gpu_check import wheels
from ci.gpu_check.parts import marked_files, select_parts
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.inputs.input_processor import prompt_builder
from despina.engine.inputs.prompt import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.registry import load_family
from despina.engine.startup.sizing import Sizing
from tests.support.media import ROOT


def attempt(*command, python=sys.executable):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("DESPINA_OPS", "PYTEST_ADDOPTS")
    } | {"PYTHON": str(python)}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)


def run(*command):
    finished = attempt(*command)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def tiny_results(folder, *arguments):
    run("ci/gpu.sh", "--cpu", "--results", folder / "results.json", *arguments)
    results = json.loads((folder / "results.json").read_text())
    assert (results["tiny"], results["card"], results["versions"]["torch"]) == (True, None, version("torch"))
    assert {part["status"] for part in results["parts"].values()} == {"passed"}
    return results["parts"]


def targets_of(parts):
    figures = [figure for part in parts.values() for figure in part["figures"]]
    assert all(0 < figure["value"] < math.inf and figure["met"] is None for figure in figures)
    return [(*figure["target"].popitem(), figure["unit"]) for figure in figures if figure["target"]]


def test_the_gpu_scripts_first_parts_in_tiny_form(tmp_path):
    parts = tiny_results(tmp_path, "first")
    assert list(parts) == [
        "serve",
        "kernels",
        "attention",
        "limits",
        "tower",
        "stall",
        "experts",
        "quantized",
        "speculation",
    ]
    assert parts["kernels"]["tests"].keys() == {"passed"}
    assert targets_of(parts) == [
        *[("at_least", 80, "% of bandwidth")] * 5,
        *[("at_least", share, "% of matrix rate") for share in (70, 60, 50)],
        *[("at_most", 60, "ms")] * 2,
        ("at_least", 60, "% of bandwidth"),
        ("at_least", 50, "% of matrix rate"),
        *[("at_least", ratio, "x bfloat16") for ratio in (1.6, 1.3, 1.4, 2.3, 1.3)],
        *[("at_most", 1.15, "x a decode step")] * 2,
    ]
    # torch's flash attention has no CPU kernel, so here is a peer that fails and ends nothing.
    assert all("NotImplementedError" in peer["error"] for peer in parts["attention"]["peer_failures"][:10])
    assert len(parts["attention"]["peer_failures"]) >= 10


def test_the_gpu_script_in_its_tiny_form(tmp_path):
    parts = tiny_results(tmp_path, "rest")
    assert parts["graphs"]["tests"].keys() == parts["parity"]["tests"].keys() == {"passed"}
    assert [ratio for _, ratio, _ in targets_of(parts)] == [*[60] * 5, 10, 5, 5, 5, 5]


def test_the_gpu_script_fails_when_a_part_does(tmp_path):
    finished = attempt(
        "ci/gpu.sh", "--cpu", "limits", "--limit=0.01", "tower", f"--results={tmp_path}/out.json"
    )
    parts = json.loads((tmp_path / "out.json").read_text())["parts"]
    assert finished.returncode == 1
    assert {name: part["status"] for name, part in parts.items()} == {
        "limits": "timed out",
        "tower": "timed out",
    }


def test_the_gpu_script_refuses_an_unknown_part():
    finished = attempt("ci/gpu.sh", "kernel")
    assert finished.returncode == 2 and "unknown part kernel" in finished.stderr


def test_the_gpu_script_runs_the_emulated_tests(tmp_path):
    """This run of pytest has them too, so here the script is stopped once the first have passed."""
    results = tmp_path / "out.json"
    command = ["ci/gpu.sh", "--emulated", "--workers=1", f"--results={results}"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PYTHON": sys.executable}) as script:
        part = {}
        while script.poll() is None and "tests" not in part:
            time.sleep(0.2)
            part = json.loads(results.read_text())["parts"]["emulated"] if results.exists() else {}
        script.terminate()
    assert part["tests"].keys() == {"passed"} and part["failures"] == []
    assert "takes no parts" in attempt("ci/gpu.sh", "--emulated", "kernels").stderr


def test_the_gpu_script_runs_every_file_of_device_tests_and_no_other():
    files = [
        word for part in select_parts([], False, 1, None) for word in part.command if word.endswith(".py")
    ]
    assert sorted(files) == sorted(marked_files("tests"))
    assert "tests/engine/models/test_parity.py" in files
    assert "tests/engine/models/test_real_sizes.py" not in files


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    (folder / "msgspec-0.1.0-py3-none-any.whl").write_bytes(b"stale")
    run("ci/gpu.sh", "--fetch", "--wheels", folder)
    return folder


def test_the_fetched_wheels_are_small_and_of_one_version_each(fetched):
    releases = {tuple(wheel.name.split("-")[:2]) for wheel in fetched.iterdir()}
    assert sorted(name for name, _ in releases) == sorted(wheels.PACKAGES)
    assert sum(wheel.stat().st_size for wheel in fetched.iterdir()) < 60 << 20


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_the_fetched_wheels_install_with_no_index(python, fetched, tmp_path):
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 36)]  # Ubuntu 22.04's
    options = [
        "--isolated",
        "--no-index",
        "--no-deps",
        "--no-compile",
        f"--python-version={python}",
        *platforms,
    ]
    run(sys.executable, "-m", "pip", "install", *options, "-f", fetched, "-t", tmp_path, *wheels.PACKAGES)
    needs = [
        Requirement(need) for found in distributions(path=[str(tmp_path)]) for need in found.requires or ()
    ]
    context = {"python_version": python, "extra": ""}
    lacking = {need.name for need in needs if not need.marker or need.marker.evaluate(context)}
    assert lacking - set(wheels.PACKAGES) == {"docopt", "numpy"}  # the next test imports them without docopt


def test_a_bare_python_imports_the_fetched_wheels(fetched, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True, with_pip=True)
    python, target = tmp_path / "bare/bin/python", tmp_path / "target"
    finished = attempt(
        "ci/gpu.sh", "--cpu", f"--wheels={target}", f"--results={tmp_path}/out.json", python=python
    )
    assert finished.returncode == 1 and "run ci/gpu.sh --fetch" in finished.stderr
    program = (
        "import sys; from ci.gpu_check import wheels; wheels.install_missing(*sys.argv[1:3]);"
        f"sys.path.insert(0, sys.argv[2]); import {', '.join(wheels.PACKAGES)}; print(num2words.num2words(2))"
    )
    target.mkdir()
    (target / "numpy").symlink_to(numpy_folder := Path(np.__file__).parent)
    (target / "numpy.libs").symlink_to(numpy_folder.with_name("numpy.libs"))
    assert run(python, "-c", program, fetched, target) == "two\n"


def test_too_much_to_take_along_fails_the_fetch(tmp_path, monkeypatch):
    def download(folder):
        with open(folder / "large-1.0-py3-none-any.whl", "wb") as file:
            file.truncate(59 << 20)

    monkeypatch.setattr(wheels, "_download", download)
    assert wheels.fetch(tmp_path) == 59 << 20
    (tmp_path / "notes").write_bytes(bytes(1 << 20))
    with pytest.raises(SystemExit, match=r"60\.0 MiB, but must stay under 60"):
        wheels.fetch(tmp_path)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama", 8.0), ("paligemma", 2.9), ("pixtral", 12.7), ("fuyu", 9.4), ("mllama", 10.7)],
)
def test_the_gpu_targets_have_real_shapes_and_prompts(name, billions, tmp_path):
    settings = Settings(model=str(write_checkpoint(name, tmp_path, is_tiny=False)))
    family = load_family(Checkpoint.open(settings))
    assert Sizing.of(family, settings).weights / 2e9 == pytest.approx(billions, abs=0.06)
    job = jobs_for(name, is_tiny=False)[0]
    raw_input = RawInput(job.text, [job.file] if job.media else [])
    (part,) = prompt_builder(family, settings).build(raw_input, SamplingParams(), 8192)
    sizes = [len(item.positions) for item in part.prompt.all_media]
    assert (
        sizes == {"llama": [], "paligemma": [256], "pixtral": [1024], "fuyu": [324], "mllama": [6404]}[name]
    )
    assert job.media or len(part.prompt.token_ids) == len(job.text) + 1


def test_the_readmes_first_command():
    assert "cat" in run("samples/demo.sh").partition("\n> ")[2].lower()
