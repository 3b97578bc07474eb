"""`despina serve MODEL`: makes a model repository from vLLM's flags, and serves OpenAI's API from it."""

import argparse
import hashlib
import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from despina.cli.triton_install import cache_folder
from despina.engine.config.settings import Settings, parse_settings
from despina.engine.config.vllm_settings import (
    FIXED_KEYS,
    FLAG_KEYS,
    IGNORED_KEYS,
    TRANSLATED_KEYS,
    from_json,
    settings_of_flags,
)
from despina.errors import LoadError
from despina.gateway.flags import pop_words_after_keys

_OWN_KEYS = ("lora_modules", "port")
_KEYS = {*Settings.__struct_fields__, *FIXED_KEYS, *FLAG_KEYS, *IGNORED_KEYS, *TRANSLATED_KEYS, *_OWN_KEYS}
_SHORT = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
_LISTS = ("allowed_media_domains", "lora_modules", "served_model_name")
_FLAG = re.compile(r"--?[A-Za-z]")  # -1 is a value
_CONFIG = 'backend: "despina"\ninstance_group [{ count: 1, kind: %s }]\n'
_WITH_METRICS = 'parameters { key: "REPORT_CUSTOM_METRICS" value: { string_value: "true" } }\n'


def _with_entry(earlier: Any, path: list[str], value: Any) -> dict[str, Any]:
    entries, (first, *rest) = earlier if isinstance(earlier, dict) else {}, path
    return entries | {first: _with_entry(entries.get(first), rest, value) if rest else value}


def _split_flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that vLLM's flags among `words` give, and the other words, which are Triton's."""
    groups = [["--model"]] if words and not _FLAG.match(words[0]) else []
    for word in words:
        if _FLAG.match(word):
            groups.append([])
        groups[-1].append(word)
    settings: dict[str, Any] = {}
    others = []
    for flag, *values in groups:
        name, has_value, value = flag.partition("=")
        name, _, entry = name.partition(".")
        key = _SHORT.get(name, name.removeprefix("--")).replace("-", "_")
        given = [value, *values] if has_value else values
        if key.startswith("no_") and key[3:] in _KEYS and not given:
            settings[key[3:]] = False
        elif re.fullmatch(r"-O\d", name) and not given:
            settings["optimization_level"] = name[2:]
        elif key not in _KEYS:
            others += [flag, *values]
        elif key in _LISTS or len(given) > 1:
            settings[key] = given
        elif entry and given:  # as in --limit-mm-per-prompt.image 4
            settings[key] = _with_entry(from_json(settings.get(key)), entry.split("."), from_json(given[0]))
        else:
            settings[key] = given[0] if given else True
    return settings, others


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
    repository = (
        cache_folder() / f"repository-{hashlib.sha256(repr((name, files)).encode()).hexdigest()[:16]}"
    )
    try:
        (repository / name / "1").mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            if not (path := repository / name / file).is_file() or path.read_text() != text:
                path.write_text(text)
    except OSError as error:
        raise LoadError(f"cannot write the model repository ({error}); XDG_CACHE_HOME moves it") from error
    return repository


def _private_ports(given: set[str]) -> list[str]:
    """Return flags that leave only the gateway open, except for the ports of Triton's that are `given`."""
    flags = [
        f"--allow-{one}=false"
        for one in ("http", "metrics")
        if given.isdisjoint([f"--{one}-port", f"--allow-{one}"])
    ]
    if "--grpc-port" in given:
        return flags
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags.append(f"--grpc-port={probe.getsockname()[1]}")
    return flags + ["--grpc-address=127.0.0.1"] * ("--grpc-address" not in given)


def prepare_model(arguments: argparse.Namespace, words: list[str]) -> list[str]:
    """Set the repository and the gateway in `arguments` from `words`, and return Triton's flags."""
    settings, flags = _split_flags([*words, *pop_words_after_keys(arguments)])
    if not isinstance(model := settings.get("model"), str):
        raise LoadError("give one model, as in `despina serve MODEL`, or --model-repository")
    kind = "KIND_MODEL"
    if settings.get("device") == "cpu":
        del settings["device"]
        kind = "KIND_CPU"
    settings = settings_of_flags(settings)
    port = settings.pop("port", 8000)
    if not re.fullmatch(r"\d{1,5}", str(port)):
        raise LoadError("--port takes one number")
    if adapters := _adapters(settings.pop("lora_modules", [])):
        settings["enable_lora"] = True
    settings.setdefault("served_model_name", model)
    if os.path.exists(model):  # model.json would look beside itself first
        settings["model"] = model = os.path.abspath(model)
    if (adapter_folder := settings.get("runtime_lora_dir")) and isinstance(adapter_folder, str):
        settings["runtime_lora_dir"] = os.path.abspath(adapter_folder)
    parse_settings(settings)  # so that a bad flag fails at once
    given = {flag.partition("=")[0] for flag in flags}
    files = {"config.pbtxt": _CONFIG % kind + _WITH_METRICS * ("--metrics-port" in given)}
    files |= {"1/model.json": json.dumps(settings), "1/multi_lora.json": json.dumps(adapters)}
    name = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII).lstrip(".") or "model"
    arguments.model_repository = [str(_write_repository(name, files))]
    arguments.openai_port = int(port) if arguments.openai_port is None else arguments.openai_port
    if not arguments.api_key and "VLLM_API_KEY" in os.environ:
        arguments.api_key = [os.environ["VLLM_API_KEY"]]
    return [*_private_ports(given), *flags]
