"""Compiles the C kernels for this processor, once, into the user's cache."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# GCC by name: its OpenMP runtime is the one that PyTorch loads, so the two share one pool of threads.
_COMMAND = ("gcc", "-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC")
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_DIGEST_LENGTH = 16


def _gcc(*arguments: str | Path) -> bytes:
    result = subprocess.run([*_COMMAND, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise OSError(f"gcc failed: {result.stderr.decode(errors='replace')[-500:]}")
    return result.stdout


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _is_whole(library: Path) -> bool:
    """Return whether `library` ends in the digest of the rest. Loading one that is cut off raises SIGBUS."""
    data = library.read_bytes() if library.is_file() else b""
    return data[-_DIGEST_LENGTH:] == _digest(data[:-_DIGEST_LENGTH]).encode()


def _build(sources: list[Path], folder: Path) -> ctypes.CDLL:
    # The compiler's own macros name its version and each feature of this processor.
    macros = sorted(_gcc("-dM", "-E", "-x", "c", os.devnull).splitlines())
    identity = repr([_COMMAND, macros, *map(Path.read_bytes, sources)]).encode()
    library = folder / f"kernels-{_digest(identity)}.so"
    if not _is_whole(library):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:  # another process may be doing the same
            output = Path(draft) / library.name
            objects = {path: Path(draft, f"{path.stem}.o") for path in sources if path.suffix == ".c"}
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(lambda path: _gcc("-c", "-o", objects[path], path), objects))
            _gcc("-shared", "-o", output, *objects.values(), "-lm")
            code = output.read_bytes()
            output.write_bytes(code + _digest(code).encode())  # the loader reads nothing past the code
            output.replace(library)
    return ctypes.CDLL(str(library))


def load_library(sources: list[Path]) -> ctypes.CDLL:
    """Load the library made of these C files and headers. It is built unless the cache has it."""
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return _build(sources, cache / "despina")
    except (OSError, RuntimeError):  # the home directory is read-only or missing
        with tempfile.TemporaryDirectory() as folder:
            return _build(sources, Path(folder))


def load_kernels() -> ctypes.CDLL:
    return load_library(_SOURCES)
