"""OpenAI's vocabulary `cl100k_base`, if tiktoken's cache has it. The gateway never downloads it."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

NAME = "cl100k_base"
_CACHE_FILE = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"  # the SHA-1 of its URL
_SHA_256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"

_loaded: list[Any] = []


def _is_cached() -> bool:
    """Look where tiktoken does. It would download the file if that were missing or damaged."""
    default = os.environ.get("DATA_GYM_CACHE_DIR", os.path.join(tempfile.gettempdir(), "data-gym-cache"))
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", default)
    try:
        return bool(folder) and hashlib.sha256(Path(folder, _CACHE_FILE).read_bytes()).hexdigest() == _SHA_256
    except OSError:
        return False


def load_vocabulary(model_name: str) -> Any:
    """Return the tiktoken encoding that a client would choose for `model_name`, or None if we lack it.

    The first call takes a fraction of a second. A file that appears later is found without a restart.
    """
    try:
        import tiktoken
    except ImportError:
        return None
    try:
        if tiktoken.encoding_name_for_model(model_name) != NAME:
            return None
    except KeyError:
        pass  # for a name that is not OpenAI's, LangChain chooses this one
    if not _loaded and _is_cached():
        _loaded.append(tiktoken.get_encoding(NAME))
    return _loaded[0] if _loaded else None
