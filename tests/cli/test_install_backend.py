"""The files that it writes. tests/backend/test_triton_ways.py serves from them."""

import os
import subprocess

import pytest

from tests.support.server import DESPINA, MODEL_PY


@pytest.fixture
def backends(tmp_path):
    for name in (
        "backends/python/stub",
        "backends/vllm/model.py",
        "backends/onnx/libtriton_onnx.so",
        "bin/tritonserver",
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("theirs")
    (tmp_path / "bin/tritonserver").chmod(0o755)
    return tmp_path / "backends"


def install(backends, *flags, path="bin"):
    environment = os.environ | {"PATH": str(backends.parent / path)}
    return subprocess.run(
        [DESPINA, "install-backend", *flags], env=environment, capture_output=True, text=True
    )


def test_it_finds_the_triton_on_path_and_may_be_repeated(backends):
    assert install(backends).stdout == f"Installed {backends}/despina/model.py\n"
    assert (backends / "despina/model.py").read_text() == MODEL_PY
    assert "is Despina already" in install(backends).stdout


def test_another_backend_is_replaced_only_when_told_and_is_kept(backends):
    source, kept = backends / "vllm/model.py", backends / "vllm/model.py.replaced"
    assert "--replace" in install(backends, "--name=vllm").stderr and source.read_text() == "theirs"
    assert install(backends, "--name=vllm", "--replace").returncode == 0
    assert (source.read_text(), kept.read_text()) == (MODEL_PY, "theirs")
    source.write_text("newer")
    assert "move it away first" in install(backends, "--name=vllm", "--replace").stderr
    assert (source.read_text(), kept.read_text()) == ("newer", "theirs")


def test_mistakes_are_named_and_write_nothing(backends):
    before = set(backends.parent.rglob("*"))
    for finished, cause in [
        (install(backends, "--name=../up"), "cannot be a backend's name"),
        (install(backends, "--name=python", "--replace"), "is a compiled backend"),
        (install(backends, "--name=onnx", "--replace"), "is a compiled backend"),
        (install(backends, "--backend-directory", backends.parent), "has no Python backend"),
        (install(backends, path="nowhere"), "no tritonserver is on PATH"),
    ]:
        assert finished.returncode == 1 and cause in finished.stderr and "Traceback" not in finished.stderr
    assert set(backends.parent.rglob("*")) == before
