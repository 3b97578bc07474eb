"""Compiles the C kernels for this processor, once, into the user's cache."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

# GCC by name: its OpenMP runtime is the one that PyTorch loads, so the two share one pool of threads.
_COMMAND = ("gcc", "-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC")
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_DIGEST_LENGTH = 16


def _gcc(*arguments: str | Path) -> bytes:
    command = [*_COMMAND, *arguments]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        errors = result.stderr.decode(errors="replace")
        raise OSError(f"gcc failed: {errors[-500:]}")
    return result.stdout


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _is_whole(library: Path) -> bool:
    """Return whether `library` ends in the digest of the rest. Loading one that is cut off raises SIGBUS."""
    if not library.is_file():
        return False
    data = library.read_bytes()
    code = data[:-_DIGEST_LENGTH]
    digest = data[-_DIGEST_LENGTH:]
    return digest == _digest(code).encode()


def _library_name(sources: list[Path]) -> str:
    """Name the library by all that its code depends on."""
    # The compiler's own macros name its version and each feature of this processor.
    macros = _gcc("-dM", "-E", "-x", "c", os.devnull).splitlines()
    texts = [source.read_bytes() for source in sources]
    identity = repr([_COMMAND, sorted(macros), *texts])
    return f"kernels-{_digest(identity.encode())}.so"


def _compile(source: Path, folder: Path) -> Path:
    output = folder / f"{source.stem}.o"
    _gcc("-c", "-o", output, source)
    return output


def _build(sources: list[Path], library: Path) -> None:
    """Build `library` in a new folder and then move it, since another process may be doing the same."""
    library.parent.mkdir(parents=True, exist_ok=True)
    c_files = [source for source in sources if source.suffix == ".c"]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        compile_there = partial(_compile, folder=Path(folder))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_there, c_files))
        draft = Path(folder) / library.name
        _gcc("-shared", "-o", draft, *objects, "-lm")
        code = draft.read_bytes()
        draft.write_bytes(code + _digest(code).encode())  # the loader reads nothing past the code
        draft.replace(library)


def _load_from(folder: Path, sources: list[Path]) -> ctypes.CDLL:
    library = folder / _library_name(sources)
    if not _is_whole(library):
        _build(sources, library)
    return ctypes.CDLL(str(library))


def load_library(sources: list[Path]) -> ctypes.CDLL:
    """Load the library made of these C files and headers. It is built unless the cache has it."""
    try:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return _load_from(Path(cache, "despina"), sources)
    except (OSError, RuntimeError):  # the home directory is read-only or missing
        with tempfile.TemporaryDirectory() as folder:
            return _load_from(Path(folder), sources)


def load_kernels() -> ctypes.CDLL:
    """Load the library of the C files in this folder."""
    return load_library(_SOURCES)
