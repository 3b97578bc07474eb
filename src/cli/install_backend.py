"""Put Despina into a Triton's backend directory, so that models can name it as their `backend`."""

import argparse
import re
import shutil
from pathlib import Path

from despina.cli.triton_install import BACKEND_SOURCE, check_python_backend, find_triton
from despina.errors import DespinaError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina install-backend` to `parser`."""
    add = parser.add_argument
    add("--name", default="despina", help="`vllm` serves that backend's models (default: %(default)s)")
    add("--backend-directory", type=Path, metavar="DIR", help="default: that of the tritonserver on PATH")
    add("--replace", action="store_true", help="another backend of this name; a copy is kept")


def run(arguments: argparse.Namespace) -> None:
    """Carry out `despina install-backend`."""
    name = arguments.name
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise DespinaError(f"{name!r} cannot be a backend's name: use letters, digits, `_`, `.` and `-`")
    if not arguments.backend_directory and not shutil.which("tritonserver"):
        raise DespinaError("no tritonserver is on PATH: give --backend-directory, or use `despina serve`")
    backends = arguments.backend_directory or find_triton().backends
    check_python_backend(backends)
    folder = backends / name
    if name == "python" or (folder / f"libtriton_{name}.so").exists():
        raise DespinaError(
            f"{folder} is a compiled backend, which Triton would prefer; choose another --name"
        )
    try:
        print(_install(folder / "model.py", arguments.replace))
    except OSError as error:
        raise DespinaError(f"cannot write {error.filename}: {error.strerror}") from error


def _install(source: Path, may_replace: bool) -> str:
    if source.is_file() and source.read_bytes() == BACKEND_SOURCE.encode():
        return f"{source} is Despina already"
    note = ""
    if source.exists() or source.is_symlink():
        kept = source.with_suffix(".py.replaced")
        if not may_replace:
            raise DespinaError(f"{source} is another backend; --replace takes its place, and keeps a copy")
        if kept.exists():
            raise DespinaError(f"{kept} holds an earlier backend; move it away first")
        note = f"; the old one is {source.rename(kept)}"
    source.parent.mkdir(exist_ok=True)
    source.write_text(BACKEND_SOURCE)
    return f"Installed {source}{note}"
