"""Keeps what a GGUF model's metadata says in the user's cache, as a transformers checkpoint's small files."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from despina.engine.gguf.paths import GgufPaths
from despina.errors import LoadError


def _key(paths: GgufPaths, has_own_tokenizer: bool) -> str:
    """Name the folder by all that its files depend on."""
    identity: list[Any] = [version("tokenizers"), has_own_tokenizer]
    for path in filter(None, (*paths.model, paths.mmproj)):
        status = path.stat()
        identity += [os.fsencode(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    package = Path(__file__).parent
    for source in sorted([*package.rglob("*.py"), *package.rglob("*.toml")]):
        identity.append(source.read_bytes())
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _write(files: dict[str, Any], folder: Path) -> None:
    """Fill a new folder and then move it, since another process may be doing the same."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        for name, contents in files.items():
            path = draft / name
            path.parent.mkdir(parents=True, exist_ok=True)
            text = contents if isinstance(contents, str) else json.dumps(contents, indent=2)
            path.write_text(text, encoding="utf-8")
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


@cache
def temporary_cache() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="despina-gguf-")


def _caches(paths: GgufPaths) -> Iterator[Path]:
    """Yield the user's cache, and then a stand-in, since the home directory may be read-only or missing."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(user_cache) and not paths.are_headers:
        yield Path(user_cache, "despina", "gguf")
    yield Path(temporary_cache().name)


def cached_folder(paths: GgufPaths, has_own_tokenizer: bool = True) -> Path:
    """Return the folder of the model's config, tokenizer and chat template. The first call writes it."""
    key = _key(paths, has_own_tokenizer)
    files = None
    for parent in _caches(paths):
        folder = parent / key
        if os.path.isdir(folder):
            return folder
        # Imported here, since the `gguf` library is needed only once for a file.
        from despina.engine.gguf.small_files import small_files

        files = files or small_files(paths, has_own_tokenizer)
        try:
            _write(files, folder)
        except OSError as error:
            failure = error
        else:
            return folder
    raise LoadError(f"cannot write the config of {paths.model[0]} to a cache: {failure}")
