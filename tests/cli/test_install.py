"""Despina installed as a user would, in an environment and a folder outside the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.cases import CASES
from tests.support.harness import SMALL
from tests.support.media import ROOT
from tests.support.server import Server, add_model


def run(*command, cwd=None):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def pip(environment, *arguments):
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", *arguments)


def new_environment(folder, *requirements):
    """It borrows our dependencies, which take gigabytes, but not our editable install of Despina."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip(folder, "install", "--no-deps", "--no-compile", *requirements)
    packages = folder / f"lib/python{sysconfig.get_python_version()}/site-packages"
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert run(folder / "bin/python", "-c", "import despina; print(despina.__file__)", cwd=folder).startswith(
        str(folder)
    )
    return folder


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built as for an install from a Git URL, which sees only what is committed."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, f"git+file://{clone}")
    return next(folder.glob("despina-*.whl"))


def test_the_wheel_holds_every_file_of_the_source(clone, wheel):
    source = {f"despina/{name}" for name in run("git", "ls-files", cwd=clone / "src").splitlines()}
    with zipfile.ZipFile(wheel) as archive:
        assert source and not source - set(archive.namelist())


def test_an_installed_copy_serves(wheel, tiny, oracle, tmp_path):
    """With images, so that its decoders' processes start from the installed files too."""
    environment = new_environment(tmp_path / "env", wheel)
    add_model(tmp_path / "models", "model", SMALL | {"model": tiny("idefics3")})
    despina = environment / "bin/despina"
    with Server("models", command=[despina, "serve"], cwd=tmp_path) as server:
        (engine,) = server.engine_processes()
        assert engine.cmdline()[0].startswith(str(environment))
        server.check("model", CASES["idefics3"], oracle("idefics3"))


def test_numpy_2_fails_the_load_and_says_what_to_install(wheel, tiny, tmp_path):
    environment = new_environment(tmp_path / "env", wheel, "numpy>=2")
    add_model(tmp_path / "models", "model", {"model": tiny("llama")})
    with Server(
        tmp_path / "models", "--exit-on-error=false", command=[environment / "bin/despina", "serve"]
    ) as server:
        assert not server.client.is_model_ready("model")
        assert f"Install NumPy 1: {environment}/bin/python3 -m pip install 'numpy<2'" in server.log
