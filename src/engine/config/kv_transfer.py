"""The settings that choose KV connectors, by vLLM's names: `kv_offloading_size` and `kv_transfer_config`."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from despina.engine.config.nixl_options import parse_nixl_options
from despina.engine.config.parsing import field_types, parse_fields
from despina.errors import LoadError

_SOURCE = "settings: `kv_transfer_config`"
_HOST = "OffloadingConnector"
_NIXL = "NixlConnector"
_LMCACHE = "LMCacheConnectorV1"
_LISTS = ("MultiConnector", "PdConnector")  # the second is Dynamo's name for the first
_ALIASES = {"SimpleCPUOffloadConnector": _HOST}
# vLLM's own host and NIXL connectors read none of these but `engine_id`, which only names an engine.
_IGNORED_KEYS = ("engine_id", "kv_buffer_size", "kv_ip", "kv_parallel_size", "kv_port", "kv_rank")
_LMCACHE_PREFIX = "lmcache."  # of LMCache's own settings, in `kv_connector_extra_config`
_LMCACHE_VERSION = "0.5.7.post1"  # its stores have no stable interface
NEEDS_LMCACHE = f"LMCache {_LMCACHE_VERSION} is not installed whole; docs/lmcache.md has the command"
_HOST_OPTIONS = {
    "cpu_bytes_to_use": Annotated[float, Meta(ge=1, le=2**60)],
    "eviction_policy": Literal["lru"],
    "spec_name": Literal["CPUOffloadingSpec"],
}


class ConnectorConfig(msgspec.Struct, frozen=True, kw_only=True):
    """One connector of `kv_transfer_config`."""

    kv_connector: str = ""
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_buffer_device: Literal["cpu", "cuda"] | None = None
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: dict[str, Any] = {}


class LMCacheConfig(NamedTuple):
    """What a model's settings say of LMCache. Its own file and environment are read at load."""

    kv_role: str
    overrides: dict[str, Any]  # of LMCache's own settings
    host_bytes: int  # for all ranks together, or 0 to leave it to those
    # Only `kv_offloading_backend` asks for it. A model.json of format version 1 may have that, and must open.
    is_optional: bool


class Connectors(NamedTuple):
    """The connectors that a model's settings ask for."""

    host_bytes: int = 0  # of host memory for evicted blocks, for all ranks together
    nixl: ConnectorConfig | None = None
    lmcache: LMCacheConfig | None = None


def _parse_connector(values: Mapping[str, Any]) -> ConnectorConfig:
    ours = {key: values[key] for key in values if key not in _IGNORED_KEYS}
    config = ConnectorConfig(**parse_fields(ours, field_types(ConnectorConfig), _SOURCE, LoadError))
    name = config.kv_connector
    if not name:
        raise LoadError(f"{_SOURCE}: `kv_connector` is missing")
    if name not in (_HOST, _NIXL, _LMCACHE, *_LISTS, *_ALIASES):
        raise LoadError(
            f"{_SOURCE}: {name:.100} is not supported; use {_HOST} for host memory, "
            f"{_NIXL} between workers, {_LMCACHE} for LMCache, or {_LISTS[0]} for several"
        )
    if config.kv_connector_module_path and name not in _LISTS:
        raise LoadError(f"{_SOURCE}: no outside code is run; remove `kv_connector_module_path`")
    if config.kv_load_failure_policy == "fail":
        raise LoadError(
            f"{_SOURCE}: what cannot be loaded is always computed again; remove `kv_load_failure_policy`"
        )
    return config


def _by_name(values: Mapping[str, Any]) -> dict[str, ConnectorConfig]:
    """Return the connector of `values`, or those that it lists."""
    if not values:
        return {}
    configs = [_parse_connector(values)]
    if configs[0].kv_connector in _LISTS:
        types = {"connectors": list[dict[str, Any]]}
        options = parse_fields(configs[0].kv_connector_extra_config, types, _SOURCE, LoadError)
        configs = [_parse_connector(entry) for entry in options.get("connectors", [])]
        if not configs:
            raise LoadError(f"{_SOURCE}: list the `connectors` in `kv_connector_extra_config`")
    by_name = {}
    for config in configs:
        name = _ALIASES.get(config.kv_connector, config.kv_connector)
        if name in by_name or name in _LISTS:
            raise LoadError(f"{_SOURCE}: `connectors` may have one each of {_HOST}, {_NIXL} and {_LMCACHE}")
        by_name[name] = config
    return by_name


def _host_bytes(config: ConnectorConfig) -> int:
    """Return the size that the host connector's `config` gives, or 0."""
    if config.kv_role != "kv_both":
        raise LoadError(f"{_SOURCE}: {_HOST} both stores and loads, so its `kv_role` must be kv_both")
    options = parse_fields(config.kv_connector_extra_config, _HOST_OPTIONS, f"{_SOURCE}: {_HOST}", LoadError)
    return int(options.get("cpu_bytes_to_use", 0))


def _check_lmcache_version() -> None:
    try:
        installed = version("lmcache")
    except PackageNotFoundError:
        raise LoadError(f"settings: {NEEDS_LMCACHE}") from None
    if installed != _LMCACHE_VERSION:
        raise LoadError(f"settings: {NEEDS_LMCACHE} (this is version {installed})")


def _lmcache_config(config: ConnectorConfig | None, host_bytes: int) -> LMCacheConfig:
    _check_lmcache_version()
    if config is None:
        return LMCacheConfig("kv_both", {}, host_bytes, is_optional=True)
    if config.kv_buffer_device == "cuda":
        raise LoadError(f"{_SOURCE}: {_LMCACHE} copies through host memory; remove `kv_buffer_device`")
    overrides = {}
    for key, value in config.kv_connector_extra_config.items():
        if not key.startswith(_LMCACHE_PREFIX):
            raise LoadError(
                f"{_SOURCE}: {_LMCACHE}: unknown key `{key:.100}`; its keys start with `{_LMCACHE_PREFIX}`"
            )
        overrides[key.removeprefix(_LMCACHE_PREFIX)] = value
    return LMCacheConfig(config.kv_role, overrides, host_bytes, is_optional=False)


def parse_connectors(offloading_gib: float, backend: str, transfer_config: Mapping[str, Any]) -> Connectors:
    """Check `kv_offloading_size` and `kv_transfer_config`. As in vLLM, the first one's size counts."""
    configs = _by_name(transfer_config)
    host_bytes = int(offloading_gib * 2**30)
    lmcache_bytes = 0
    if backend == "lmcache":
        lmcache_bytes = host_bytes
        host_bytes = 0
    lmcache = None
    if lmcache_bytes or _LMCACHE in configs:
        lmcache = _lmcache_config(configs.get(_LMCACHE), lmcache_bytes)
    if _HOST in configs:
        own_bytes = _host_bytes(configs[_HOST])
        host_bytes = host_bytes or own_bytes
        if not host_bytes:
            raise LoadError(f"{_SOURCE}: {_HOST} needs `cpu_bytes_to_use` in `kv_connector_extra_config`")
    if _NIXL in configs:
        parse_nixl_options(configs[_NIXL].kv_connector_extra_config)
    return Connectors(host_bytes, configs.get(_NIXL), lmcache)
