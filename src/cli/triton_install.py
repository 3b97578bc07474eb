"""Helpers that find a Triton server, and lay out a backend directory with Despina in it."""

import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from despina.errors import LoadError

BACKEND_NAMES = ("despina", "vllm")
BACKEND_SOURCE = "from despina.model import TritonPythonModel\n"
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class TritonInstall:
    """Where a tritonserver and its parts are."""

    binary: Path
    backends: Path
    stub: Path | None = None  # where the Python backend comes without one
    library_dirs: tuple[Path, ...] = ()

    def environment(self) -> dict[str, str]:
        def prepend(variable: str, *folders: Path) -> str:
            return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

        # The stub takes its packages from the first python3 on PATH.
        path = prepend("PATH", Path(sys.executable).parent)
        return os.environ | {"PATH": path, "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", *self.library_dirs)}


def _libpython_dir() -> Path:
    version = sysconfig.get_python_version()
    name = f"libpython{version}.so.1.0"
    libdir = Path(sysconfig.get_config_var("LIBDIR"))
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    for folder in (Path(sys.base_prefix) / "lib", libdir, libdir / multiarch):
        if (folder / name).exists():
            return folder
    raise LoadError(
        f"Triton needs {name}, which this Python lacks. On Debian or Ubuntu: apt install libpython{version}"
    )


def find_triton() -> TritonInstall:
    """Return the Triton install on PATH, else the one in the `server` extra."""
    if on_path := shutil.which("tritonserver"):
        binary = Path(on_path).resolve()
        beside = binary.parent.parent / "backends"
        return TritonInstall(binary, beside if beside.is_dir() else Path("/opt/tritonserver/backends"))
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise LoadError(
            "found no Triton: put `tritonserver` on PATH, or install Despina with its `server` extra"
        )
    root = Path(package.origin).parent / "tritonserver"
    version = sysconfig.get_python_version()
    stub = root / "python_backend_stubs" / version / _STUB
    if not stub.exists():
        raise LoadError(f"the `server` extra has no Python backend for Python {version}")
    libraries = (root.parent.parent / "nvidia_pytriton.libs", _libpython_dir())
    return TritonInstall(root / "bin" / "tritonserver", root / "backends", stub, libraries)


def check_python_backend(backends: Path) -> None:
    """Refuse a backend directory without Triton's Python backend, which ours runs on."""
    if not (backends / "python").is_dir():
        raise LoadError(f"{backends} has no Python backend; name the right folder with --backend-directory")


def cache_folder() -> Path:
    """Return Despina's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "despina"


def prepare_backends(install: TritonInstall) -> Path:
    """Return a directory in the user's cache with `install`'s backends and ours. `install` is unchanged."""
    check_python_backend(install.backends)
    backends = sorted(entry for entry in install.backends.iterdir() if entry.name not in BACKEND_NAMES)
    identity = repr([(path, path.lstat().st_mtime_ns) for path in filter(None, [*backends, install.stub])])
    cache = cache_folder()
    folder = cache / f"backends-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=cache))
    for backend in backends:
        if backend.name == "python" and install.stub:
            # Copies, since Triton refuses a library that is a link out of its backend's folder.
            shutil.copytree(backend, draft / "python")
            shutil.copy(install.stub, draft / "python")
        else:
            (draft / backend.name).symlink_to(backend)
    for name in BACKEND_NAMES:
        (draft / name).mkdir()
        (draft / name / "model.py").write_text(BACKEND_SOURCE)
    try:
        draft.rename(folder)
    except OSError:  # another server got there first
        shutil.rmtree(draft)
    return folder
