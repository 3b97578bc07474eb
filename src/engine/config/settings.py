"""The engine's settings: the keys of `model.json`, under vLLM's names."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.config.kv_events import parse_kv_events
from despina.engine.config.kv_transfer import Connectors, parse_connectors
from despina.engine.config.parsing import Count, PositiveCount, Seed, field_types, parse_fields
from despina.engine.config.pooler_config import parse_pooler_config
from despina.engine.config.runtime_lora import settle_runtime_lora
from despina.engine.config.speculative import SpeculativeConfig, parse_speculative_config
from despina.engine.config.vllm_settings import translate_settings
from despina.errors import LoadError
from despina.multimodal.payload import MAX_ITEM_BYTES

logger = logging.getLogger(__name__)

Modality = Literal["image", "audio", "video"]
# A name or an address, with no scheme, port or wildcard.
_Host = Annotated[str, Meta(pattern=r"^([\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$")]

# The first three quantise at load. The others are vLLM's names for what a checkpoint already is.
_Quantization = Literal[
    "fp8",
    "int8",
    "int4",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
    "gguf",
]
_Task = Literal["auto", "generate", "transcription", "embed", "embedding", "classify", "score", "reward"]

_DEFAULT_MEDIA_LIMIT = 64
_PATH_KEYS = (
    "model",
    "tokenizer",
    "mmproj",
    "download_dir",
    "generation_config",
    "chat_template",
    "speculative_model",
    "runtime_lora_dir",
)
# A stored model.json of format version 1 may have any value for these, and must still open.
_LENIENT_KEYS = (
    "chat_template_content_format",
    "enable_log_requests",
    "log_level",
    "max_num_active_seqs",
    "max_num_queued_reqs",
    "max_num_queued_tokens",
    "max_num_scheduled_tokens",
    "scheduling_policy",
    "stream_interval",
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A model's settings, checked and with their defaults. docs/settings.md describes each."""

    model: Annotated[str, Meta(min_length=1)]
    tokenizer: str | None = None
    mmproj: Annotated[str, Meta(min_length=1)] | None = None
    # The checkpoint's files say which format it is in, so "mistral" in these three changes nothing.
    tokenizer_mode: Literal["auto", "hf", "mistral"] = "auto"
    config_format: Literal["auto", "hf", "mistral"] = "auto"
    load_format: Literal["auto", "safetensors", "pt", "mistral", "gguf", "dummy"] = "auto"
    model_impl: Literal["auto", "despina", "vllm", "transformers"] = "auto"
    hf_overrides: dict[str, Any] = {}
    revision: str | None = None
    tokenizer_revision: str | None = None
    served_model_name: str | list[str] = []
    download_dir: str | None = None
    dtype: Literal["auto", "float32", "float", "float16", "half", "bfloat16"] = "auto"
    quantization: _Quantization | None = None
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    seed: Seed | None = None
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    max_num_seqs: PositiveCount = 256
    max_num_batched_tokens: PositiveCount | None = None
    block_size: Annotated[int, Meta(ge=1, le=1024)] = 16
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9
    kv_cache_memory_bytes: PositiveCount | None = None
    num_gpu_blocks_override: PositiveCount | None = None
    enable_prefix_caching: bool = True
    kv_offloading_size: Annotated[float, Meta(ge=0, le=1 << 30)] = 0.0  # in GiB
    kv_offloading_backend: Literal["native", "lmcache"] = "native"
    kv_transfer_config: dict[str, Any] = {}
    kv_events_config: dict[str, Any] = {}
    enable_chunked_prefill: bool = True
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    enforce_eager: bool = False
    speculative_config: dict[str, Any] = {}
    limit_mm_per_prompt: dict[Modality, Count] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    mm_processor_cache_gb: Annotated[float, Meta(ge=0, le=1024)] = 1.0
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = {}
    chat_template: str | None = None
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: dict[str, Any] = {}
    reasoning_parser: str | None = None
    enable_lora: bool = False
    max_loras: PositiveCount | None = None
    max_lora_rank: PositiveCount | None = None
    runtime_lora_dir: Annotated[str, Meta(min_length=1)] | None = None
    tensor_parallel_size: PositiveCount = 1
    enable_expert_parallel: bool = False
    nnodes: PositiveCount = 1
    master_addr: str = "127.0.0.1"
    master_port: Annotated[int, Meta(ge=1, le=65535)] = 29501
    max_step_seconds: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    # The checkpoint says what a model can do. pooling/overrides.py checks these three against that.
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify", "reward"] = "auto"
    task: _Task = "auto"
    pooler_config: dict[str, Any] = {}
    disable_log_stats: bool = False
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | None = None
    enable_log_requests: bool = False
    stream_interval: PositiveCount = 1
    allowed_media_domains: list[_Host] = []
    media_fetch_seconds: Annotated[float, Meta(gt=0, le=3600)] = 10.0
    max_media_bytes: PositiveCount = MAX_ITEM_BYTES
    max_image_pixels: PositiveCount = 250_000_000
    max_audio_seconds: Annotated[float, Meta(gt=0, le=1e9)] = 7200.0
    max_video_seconds: Annotated[float, Meta(gt=0, le=1e9)] = 7200.0
    max_video_frames: Annotated[int, Meta(ge=2, le=1 << 16)] = 768
    max_video_pixels: Annotated[int, Meta(ge=1, le=1 << 28)] = 36_000_000
    max_decode_seconds: Annotated[float, Meta(gt=0, le=1e6)] = 120.0
    max_decode_bytes: Annotated[int, Meta(ge=1, le=1 << 50)] = 1 << 30
    max_text_bytes: PositiveCount = 16 << 20
    max_parameter_bytes: PositiveCount = 1 << 20
    max_parameter_depth: Annotated[int, Meta(ge=1, le=256)] = 64
    max_grammar_seconds: Annotated[float, Meta(gt=0, le=3600)] = 10.0
    max_grammar_bytes: Annotated[int, Meta(ge=1, le=1 << 50)] = 2 << 30
    max_n: Annotated[int, Meta(ge=1, le=128)] = 128
    max_logprobs: Annotated[int, Meta(ge=0, le=20)] = 20
    max_waiting_requests: PositiveCount = 4096
    max_waiting_media_bytes: PositiveCount = 2 << 30
    max_num_queued_reqs: Count | None = None
    max_num_queued_tokens: Count | None = None

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return parse_speculative_config(self.speculative_config)

    @property
    def connectors(self) -> Connectors:
        return parse_connectors(self.kv_offloading_size, self.kv_offloading_backend, self.kv_transfer_config)

    def step_seconds(self, device_type: str) -> float:
        """Return how long a step may take before the engine counts as hung."""
        default = 120.0 if device_type == "cuda" else 1800.0
        return self.max_step_seconds or default

    def media_limit(self, modality: Modality) -> int:
        """Return how many items a prompt may have. Turning images off turns video off too, by default."""
        is_off = modality == "video" and not self.media_limit("image")
        default = 0 if is_off else _DEFAULT_MEDIA_LIMIT
        return self.limit_mm_per_prompt.get(modality, default)


_TYPES = field_types(Settings)


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Check `values`, which may have vLLM's keys of any version. One LoadError names all the bad ones."""
    ours, problems = translate_settings(values)
    parsed = parse_fields(ours, _TYPES, "settings", LoadError, problems)
    if "model" not in parsed:
        raise LoadError("settings: `model` is missing; give a Hugging Face model id or a folder")
    speculative = parsed.get("speculative_config", {})
    is_mtp = str(speculative.get("method")).endswith("mtp")
    if is_mtp and speculative.get("model") == parsed["model"]:  # vLLM's recipes name the model again
        parsed["speculative_config"] = speculative | {"model": None}
    parse_speculative_config(parsed.get("speculative_config", {}))
    parse_pooler_config(parsed.get("pooler_config", {}))
    parse_kv_events(parsed.get("kv_events_config", {}))
    settle_runtime_lora(parsed)
    settings = Settings(**parsed)
    _check_connectors(settings)
    return settings


def _check_connectors(settings: Settings) -> None:
    if any(settings.connectors) and not settings.enable_prefix_caching:
        key = "kv_offloading_size" if settings.kv_offloading_size else "kv_transfer_config"
        raise LoadError(
            f"settings: `{key}` moves blocks of the prefix cache, so it needs `enable_prefix_caching`"
        )


def is_path(candidate: Path) -> bool:
    """Return whether there is a file or a folder at `candidate`, which may be any text."""
    try:
        return candidate.exists()
    except OSError:  # a template's own text can be too long for a file name
        return False


def _resolve_path(value: str, folder: Path) -> str:
    """Return `value` as an absolute path if it names something in `folder`, and else as it is."""
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        # Triton's interpreter has ASCII file names, and the tokenizers library takes no escaped ones. A
        # descriptor, open for the life of the process, gives the file an ASCII name.
        for start in (folder, Path.cwd()):
            with contextlib.suppress(OSError, ValueError):
                name = os.path.join(os.fsencode(start), os.path.expanduser(value.encode()))
                return f"/proc/{os.getpid()}/fd/{os.open(name, os.O_PATH)}"
    beside = folder / value
    if is_path(beside):
        return str(beside.absolute())
    place, _, choice = value.rpartition(":")  # of a GGUF model in a folder
    if place and is_path(folder / place):
        return f"{(folder / place).absolute()}:{choice}"
    return value


def _resolve_entry(entries: dict[str, Any], key: str, folder: Path) -> None:
    value = entries.get(key)
    if isinstance(value, str) and value:
        entries[key] = _resolve_path(value, folder)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # from bytes, json copes with a byte-order mark
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].split(b"\n")
        place = f"line {len(lines)} column {len(lines[-1]) + 1}"
        raise LoadError(f"{path} is not valid {error.encoding}, at {place}; save it as UTF-8") from error
    except (RecursionError, ValueError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return values


def read_multi_lora_json(path: Path) -> dict[str, str]:
    """Return each LoRA adapter's folder by name, from the `multi_lora.json` at `path`."""
    folders = _read_object(path)
    for name, folder in folders.items():
        if not isinstance(folder, str) or not folder:
            raise LoadError(f"{path}: the adapter {name!r} needs the path of its folder, not {folder!r}")
    return {name: _resolve_path(folder, path.parent) for name, folder in folders.items()}


def _drop_bad_lenient_values(values: dict[str, Any]) -> None:
    for key in _LENIENT_KEYS:
        ours, _ = translate_settings({key: values.get(key)})
        try:
            parse_fields(ours, _TYPES, f"The setting `{key}` has no effect", LoadError)
        except LoadError as error:
            logger.warning("%s", error)
            del values[key]


def _drop_unmet_offloading(values: dict[str, Any]) -> None:
    """A stored model.json of format version 1 must open, even if its offloading cannot be had."""
    keys = ("kv_offloading_size", "kv_offloading_backend")
    if values.keys().isdisjoint(keys):
        return
    related = {key: values.get(key) for key in (*keys, "enable_prefix_caching")}
    try:
        parse_settings({"model": "any", **related})
    except LoadError as error:
        logger.warning("The KV cache is not offloaded: %s", error)
        for key in keys:
            values.pop(key, None)


def read_model_json(path: Path) -> dict[str, Any]:
    """Return the settings in `path`. A relative path that exists beside the file is made absolute."""
    values = _read_object(path)
    _drop_bad_lenient_values(values)
    _drop_unmet_offloading(values)
    for key in _PATH_KEYS:
        _resolve_entry(values, key, path.parent)
    speculative = values.get("speculative_config")
    if isinstance(speculative, dict):
        _resolve_entry(speculative, "model", path.parent)
    return values
