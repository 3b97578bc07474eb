import json
import math
import os
import subprocess
import sys
import venv
from importlib.metadata import distributions, version
from pathlib import Path

import numpy as np
import pytest
import yaml
from packaging.requirements import Requirement

from benchmarks.gpu.against_generate import jobs_for
from benchmarks.gpu.shapes import write_checkpoint
from ci.gpu_check import wheels
from ci.gpu_check.environment import prepare_environment
from ci.gpu_check.parts import GROUPS, NAMES, TESTS, emulated_part, marked_files, select_parts
from ci.gpu_check.results import LOG_VARIABLE, read_log
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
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


def test_the_gpu_script_in_its_tiny_form(tmp_path):
    """One part of each sort goes through the script: the server's check, and one that pytest runs."""
    run("ci/gpu.sh", "--cpu", "--results", tmp_path / "results.json", "serve", "kernels")
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["tiny"], results["card"], results["versions"]["torch"]) == (True, None, version("torch"))
    parts = results["parts"]
    assert {name: part["status"] for name, part in parts.items()} == {"serve": "passed", "kernels": "passed"}
    assert parts["kernels"]["tests"].keys() == {"passed"}


def test_every_timed_part_gives_figures_and_one_with_a_target(tmp_path):
    """The parts share one process here, which imports the libraries once."""
    assert set(NAMES) == {"serve", *TESTS, *GROUPS["speed"]}
    program = (
        "import os, sys; from benchmarks.gpu.__main__ import run_part\n"
        "os.environ['DESPINA_OPS'] = 'kernels'\n"
        "for part in sys.argv[2:]:\n"
        f"    os.environ['{LOG_VARIABLE}'] = os.path.join(sys.argv[1], part)\n"
        "    assert not run_part(part, is_tiny=True).has_failed, part"
    )
    run("env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", program, tmp_path, *GROUPS["speed"])
    for name in GROUPS["speed"]:
        figures = read_log(tmp_path / name)["figures"]
        assert all(0 < figure["value"] < math.inf and figure["met"] is None for figure in figures), name
        assert any(figure["target"] for figure in figures), name
    # torch's flash attention has no CPU kernel, so here is a peer that fails and ends nothing.
    peer_failures = read_log(tmp_path / "attention")["peer_failures"]
    assert all("NotImplementedError" in peer["error"] for peer in peer_failures[:10])
    assert len(peer_failures) >= 10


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
    """This run of pytest has them too, so here the script's command is narrowed to the emulator's own."""
    part = emulated_part(num_workers=1, limit_seconds=None)
    assert part.command[-1] == "tests/emulated"
    part.command[-1] += "/test_machine.py"
    part.command.extend(["-k", "sound_kernel"])
    log = tmp_path / "log"
    assert part.run(prepare_environment(tmp_path, hides_gpu=True), log) == 0
    assert read_log(log)["tests"].keys() == {"passed"}
    assert "takes no parts" in attempt("ci/gpu.sh", "--emulated", "kernels").stderr


def test_the_tiny_form_finds_tests_for_its_later_parts():
    """This run of pytest has those tests too, so here they are only collected, in one process."""
    names = ["graphs", "parity"]
    files = [file for name in names for file in marked_files(*TESTS[name][0])]
    keywords = " or ".join(f"({TESTS[name][1]})" for name in names)
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "device or gpu", "-k", keywords]
    finished = attempt(*command, *files)
    assert finished.returncode == 0, finished.stdout
    listed = finished.stdout
    for name in names:
        assert any(f"{file}::" in listed for file in marked_files(*TESTS[name][0])), listed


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
    in_every_image = {"numpy", "pytest", "pyyaml", "tqdm"}  # transformers needs the last two
    never_imported = {"docopt", "requests"}  # as the next test shows
    assert lacking - set(wheels.PACKAGES) == in_every_image | never_imported


def test_a_bare_python_imports_the_fetched_wheels(fetched, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True, with_pip=True)
    python, target = tmp_path / "bare/bin/python", tmp_path / "target"
    finished = attempt(
        "ci/gpu.sh", "--cpu", f"--wheels={target}", f"--results={tmp_path}/out.json", python=python
    )
    assert finished.returncode == 1 and "run ci/gpu.sh --fetch" in finished.stderr
    imported = ", ".join(wheels.PACKAGES)
    program = (
        "import sys; from ci.gpu_check import wheels; wheels.install_missing(*sys.argv[1:3]);"
        f"sys.path.insert(0, sys.argv[2]); import {imported}; print(num2words.num2words(2))"
    )
    target.mkdir()
    (target / "numpy").symlink_to(numpy_folder := Path(np.__file__).parent)
    (target / "numpy.libs").symlink_to(numpy_folder.with_name("numpy.libs"))
    (target / "yaml").symlink_to(Path(yaml.__file__).parent)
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
