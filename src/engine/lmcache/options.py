"""Reads LMCache's own settings: its file, then its environment, then those of `kv_transfer_config`.

LMCache's reader passes over an unknown key or a bad value. Here each is honoured or refused.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.config.parsing import PositiveCount, field_types, parse_fields
from despina.errors import LoadError

_SOURCE = "LMCache's settings"
_SCHEMES = ("fs://", "redis://", "rediss://")


class LMCacheOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that are honoured, with LMCache's names and defaults. Sizes are GiB for each rank."""

    local_cpu: bool = True
    max_local_cpu_size: Annotated[float, Meta(gt=0, le=1 << 30)] = 5.0
    local_disk: Annotated[str, Meta(min_length=1)] | None = None
    max_local_disk_size: Annotated[float, Meta(ge=0, le=1 << 30)] = 0.0
    remote_url: str | None = None
    cache_policy: Literal["LRU", "LFU", "FIFO", "MRU"] = "LRU"
    lookup_timeout_ms: PositiveCount = 3000
    blocking_timeout_secs: PositiveCount = 10
    # These say what is done in any case.
    save_decode_cache: bool = True
    enable_async_loading: bool = True


def _file_values() -> dict[str, Any]:
    path = os.environ.get("LMCACHE_CONFIG_FILE")
    if not path:
        return {}
    try:
        return msgspec.yaml.decode(Path(path).read_bytes(), type=dict[str, Any] | None) or {}
    except (OSError, msgspec.MsgspecError) as error:
        raise LoadError(f"LMCACHE_CONFIG_FILE cannot be read: {error}") from error


def _is_default(value: Any, default: Any) -> bool:
    try:
        return bool(msgspec.convert(value, type(default), strict=False) == default)
    except msgspec.ValidationError:
        return False


def read_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> LMCacheOptions:
    """`defaults` has all of LMCache's keys. Those that are not honoured may have only their default."""
    values = _file_values()
    for key in defaults:
        variable = f"LMCACHE_{key.upper()}"
        if variable in os.environ:
            values[key] = os.environ[variable]
    values.update(overrides)

    types = field_types(LMCacheOptions)
    problems = []
    for key in sorted(values.keys() & defaults.keys() - types.keys()):
        if not _is_default(values.pop(key), defaults[key]):
            problems.append(f"`{key}` is not supported; remove it")
    options = LMCacheOptions(**parse_fields(values, types, _SOURCE, LoadError, problems))
    problem = _problem_with(options)
    if problem:
        raise LoadError(f"{_SOURCE}: {problem}")
    return options


def _problem_with(options: LMCacheOptions) -> str | None:
    if not options.save_decode_cache:
        return "`save_decode_cache` cannot be false: a chat's next turn is found only after its last answer"
    if not options.enable_async_loading:
        return "`enable_async_loading` cannot be false: no step waits for a load"
    if options.remote_url is not None and not options.remote_url.startswith(_SCHEMES):
        return f"`remote_url` must start with one of {', '.join(_SCHEMES)}"
    if options.local_disk and not options.max_local_disk_size:
        return "`local_disk` needs `max_local_disk_size`"
    if not (options.local_cpu or options.local_disk or options.remote_url):
        return "there is nowhere to store; set `local_cpu`, `local_disk` or `remote_url`"
    return None
