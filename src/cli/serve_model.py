"""`despina serve MODEL`: makes a model repository from vLLM's flags, and serves OpenAI's API from it."""

import argparse
import hashlib
import json
import os
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

from despina.backend.schema import declared_tensors
from despina.cli.model_flags import read_model_flags
from despina.cli.triton_install import cache_folder
from despina.engine.config.settings import parse_settings
from despina.engine.config.vllm_settings import from_json, settings_of_flags
from despina.errors import LoadError
from despina.gateway.flags import pop_words_after_keys

_CONFIG = 'backend: "despina"\ninstance_group [{ count: 1, kind: %s }]\n'
_WITH_METRICS = 'parameters { key: "REPORT_CUSTOM_METRICS" value: { string_value: "true" } }\n'
_NO_AUTO_COMPLETE = "--disable-auto-complete-config"


def _adapters(modules: list[str]) -> dict[str, str]:
    adapters = {}
    for module in modules:
        described = from_json(module)
        name, _, path = module.partition("=")
        if isinstance(described, dict):
            name = described.get("name", "")
            path = described.get("path", "")
        if not (name and path):
            raise LoadError(f"--lora-modules takes NAME=FOLDER, not {module!r}")
        adapters[name] = path
    return adapters


def _write_repository(name: str, files: dict[str, str]) -> Path:
    """Write `files` into the user's cache. Servers with the same flags share them."""
    digest = hashlib.sha256(repr((name, files)).encode()).hexdigest()
    repository = cache_folder() / f"repository-{digest[:16]}"
    try:
        (repository / name / "1").mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            path = repository / name / file
            if not path.is_file() or path.read_text() != text:
                path.write_text(text)
    except OSError as error:
        raise LoadError(f"cannot write the model repository ({error}); XDG_CACHE_HOME moves it") from error
    return repository


def _private_ports(given: set[str]) -> list[str]:
    """Return flags that leave only the gateway open, except for the ports of Triton's that are `given`."""
    flags = []
    for service in ("http", "metrics"):
        if given.isdisjoint([f"--{service}-port", f"--allow-{service}"]):
            flags.append(f"--allow-{service}=false")
    if "--grpc-port" in given:
        return flags
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags.append(f"--grpc-port={probe.getsockname()[1]}")
    if "--grpc-address" not in given:
        flags.append("--grpc-address=127.0.0.1")
    return flags


def _without_auto_complete(given: set[str]) -> list[str]:
    """Our config is complete, and Triton would take over a second to find that out. A `given` flag holds."""
    if given.isdisjoint([_NO_AUTO_COMPLETE, "--strict-model-config"]):
        return [_NO_AUTO_COMPLETE]
    return []


class FlaggedModel(NamedTuple):
    """What the flags say of a model."""

    settings: dict[str, Any]  # as in model.json
    adapters: dict[str, str]  # as in multi_lora.json
    device: str


def settle_model(flags: dict[str, Any]) -> FlaggedModel:
    """Take apart vLLM's `flags`, which name a model and no port."""
    flags = dict(flags)
    model = flags["model"]
    device = "auto"
    if flags.get("device") == "cpu":
        device = flags.pop("device")
    settings = settings_of_flags(flags)
    adapters = _adapters(settings.pop("lora_modules", []))
    if adapters:
        settings["enable_lora"] = True
    settings.setdefault("served_model_name", model)
    if os.path.exists(model):  # model.json would look beside itself first
        settings["model"] = os.path.abspath(model)
    adapter_folder = settings.get("runtime_lora_dir")
    if adapter_folder and isinstance(adapter_folder, str):
        settings["runtime_lora_dir"] = os.path.abspath(adapter_folder)
    return FlaggedModel(settings, adapters, device)


def prepare_model(arguments: argparse.Namespace, words: list[str]) -> list[str]:
    """Set the repository and the gateway in `arguments` from `words`, and return Triton's flags."""
    model_flags, flags = read_model_flags([*words, *pop_words_after_keys(arguments)])
    if not isinstance(model_flags.get("model"), str):
        raise LoadError("give one model, as in `despina serve MODEL`, or --model-repository")
    port = model_flags.pop("port", 8000)
    if not re.fullmatch(r"\d{1,5}", str(port)):
        raise LoadError("--port takes one number")
    settings, adapters, device = settle_model(model_flags)
    model = settings["model"]
    kind = "KIND_CPU" if device == "cpu" else "KIND_MODEL"
    parse_settings(settings)  # so that a bad flag fails at once
    given = {flag.partition("=")[0] for flag in flags}
    config = _CONFIG % kind + declared_tensors()
    if "--metrics-port" in given:
        config += _WITH_METRICS
    files = {
        "config.pbtxt": config,
        "1/model.json": json.dumps(settings),
        "1/multi_lora.json": json.dumps(adapters),
    }
    name = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII).lstrip(".") or "model"
    arguments.model_repository = [str(_write_repository(name, files))]
    if arguments.openai_port is None:
        arguments.openai_port = int(port)
    if not arguments.api_key and "VLLM_API_KEY" in os.environ:
        arguments.api_key = [os.environ["VLLM_API_KEY"]]
    return [*_private_ports(given), *_without_auto_complete(given), *flags]
