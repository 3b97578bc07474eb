"""The setting `runtime_lora_dir`, and the reading of adapters from that folder and from nowhere else."""

import math
import os
import stat
from typing import Any

import numpy as np

from despina.errors import InvalidRequest, LoadError, UnknownLoRA

_VLLM_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def _as_bytes(path: str) -> bytes:
    """Encode `path` as UTF-8. Triton's interpreter would take only ASCII."""
    return path.encode(errors="surrogateescape")


def settle_runtime_lora(settings: dict[str, Any]) -> None:
    """Check `runtime_lora_dir` among the parsed `settings`, and let it turn `enable_lora` on."""
    folder = settings.get("runtime_lora_dir")
    is_turned_off = settings.get("enable_lora") is False
    if folder is None:
        is_asked_for = os.environ.get(_VLLM_VARIABLE, "").strip().lower() in ("1", "true")
        if is_asked_for and not is_turned_off:
            raise LoadError(
                f"{_VLLM_VARIABLE} is set, but adapters load only from a stated folder: add "
                '`--runtime-lora-dir FOLDER`, or "runtime_lora_dir" in model.json. '
                'For a model that takes no adapters, set "enable_lora": false'
            )
        return
    if is_turned_off:
        raise LoadError("settings: `runtime_lora_dir` is set, but `enable_lora` is false; remove one of them")
    if not os.path.isdir(_as_bytes(folder)):
        raise LoadError(f"settings: `runtime_lora_dir` is {folder!r}, which is not a folder")
    settings["runtime_lora_dir"] = os.path.abspath(folder)
    settings["enable_lora"] = True


def _confine(real_path: bytes, root: bytes, shown: str) -> None:
    if os.path.commonpath([root, real_path]) != root:
        raise InvalidRequest(f"{shown} leads outside `runtime_lora_dir`, from which alone adapters load")


def _read_file(
    root: bytes, folder: bytes, name: str, shown_folder: str, max_bytes: float
) -> np.ndarray | None:
    shown = f"{name} in {shown_folder}"
    path = os.path.realpath(os.path.join(folder, name.encode()))
    _confine(path, root, shown)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for its writer
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        # A link may have been put on the way since the check.
        _confine(os.readlink(b"/proc/self/fd/%d" % descriptor), root, shown)
        before = os.fstat(descriptor)
        if not stat.S_ISREG(before.st_mode):
            raise InvalidRequest(f"{shown} is not a plain file")
        if before.st_size > max_bytes:
            raise InvalidRequest(f"the host has too little free memory for {shown}; unload other adapters")
        content = np.empty(before.st_size, np.uint8)
        with open(descriptor, "rb", closefd=False) as file:
            num_read = file.readinto(content.data)
        after = os.fstat(descriptor)
        if (num_read, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise InvalidRequest(f"{shown} changed while it was read")
        return content
    finally:
        os.close(descriptor)


def read_adapter_files(
    runtime_lora_dir: str, lora_path: str, max_bytes: float = math.inf
) -> dict[str, np.ndarray]:
    """Return the bytes of the adapter at `lora_path`, by file. A relative path starts in the folder."""
    shown = f"`lora_path` {lora_path!r:.200}"
    try:
        root = os.path.realpath(_as_bytes(runtime_lora_dir))
        folder = os.path.realpath(os.path.join(root, _as_bytes(lora_path)))
        _confine(folder, root, shown)
        config = _read_file(root, folder, _CONFIG_FILE, shown, max_bytes)
        if config is None:
            raise UnknownLoRA(
                f"No adapter found: {shown} is not a folder with {_CONFIG_FILE} inside `runtime_lora_dir`. "
                "Adapters are not downloaded"
            )
        for name in _WEIGHT_FILES:
            weights = _read_file(root, folder, name, shown, max_bytes)
            if weights is not None:
                return {_CONFIG_FILE: config, name: weights}
    except OSError as error:
        raise InvalidRequest(f"cannot read {shown}: {error.strerror}") from error
    except (MemoryError, ValueError) as error:  # the latter for a zero byte, or half a surrogate pair
        raise InvalidRequest(f"cannot read {shown}: {error}") from error
    raise InvalidRequest(f"{shown} has neither {' nor '.join(_WEIGHT_FILES)}")
