"""Builds the connector to LMCache. Only then is LMCache imported."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from despina.engine.config.kv_transfer import NEEDS_LMCACHE, LMCacheConfig
from despina.engine.config.settings import Settings
from despina.engine.lmcache.connector import LMCacheConnector
from despina.engine.lmcache.options import read_options
from despina.engine.lmcache.transfers import NUM_BAYS, Transfers
from despina.engine.parallel.group import all_reduce_min
from despina.engine.runner.gpu_copier import blocks_per_buffer
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.startup.host_tier import host_room, open_copier
from despina.errors import LoadError

if TYPE_CHECKING:
    from despina.engine.lmcache.store import Store

logger = logging.getLogger(__name__)

_GIB = 2**30
_MIN_BLOCKS = 16  # in LMCache's memory. It waits for ever for room that it cannot make


def open_lmcache_connector(
    config: LMCacheConfig,
    get_fingerprint: Callable[[], str],
    settings: Settings,
    runner: ModelRunner,
    num_instances: int,
) -> list[LMCacheConnector]:
    """Give `runner` its half, and return the scheduler's. Return none if an optional store cannot be had."""
    num_ranks = settings.tensor_parallel_size
    store = None
    try:
        store = _open_store(config, get_fingerprint, settings, runner, num_instances)
    except LoadError as error:
        _go_without(config, error)
    is_open_everywhere = num_ranks == 1 or all_reduce_min(int(store is not None))
    if store is None:
        return []
    if not is_open_everywhere:
        logger.warning("The KV cache is not offloaded: another rank cannot open LMCache")
        store.close()
        return []

    pool = runner.pool
    block_bytes = pool.layout.bytes_per_block
    blocks_per_bay = min(blocks_per_buffer(block_bytes), pool.block_bytes.shape[1])
    try:
        copier = open_copier(pool, 2 * NUM_BAYS * blocks_per_bay, num_ranks)
    except LoadError as error:
        store.close()
        _go_without(config, error)
        return []
    transfers = Transfers(store, copier, blocks_per_bay)
    runner.copy_jobs.connectors.append(transfers)
    logger.info(
        "LMCache is open, with %.2f GiB of host memory for each rank", store.options.max_local_cpu_size
    )
    return [LMCacheConnector(transfers, config.kv_role, block_bytes * num_ranks)]


def _go_without(config: LMCacheConfig, cause: LoadError) -> None:
    """Warn that the model opens without LMCache, or raise `cause` if it may not."""
    if not config.is_optional:
        raise cause
    logger.warning("The KV cache is not offloaded: %s", cause)


def _open_store(
    config: LMCacheConfig,
    get_fingerprint: Callable[[], str],
    settings: Settings,
    runner: ModelRunner,
    num_instances: int,
) -> "Store":
    layout = runner.pool.layout
    if not layout.blocks_per_token:
        raise LoadError(f"LMCache has nothing to store, since {settings.model} keeps no KV cache")
    os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")  # it would log `remote_url` with its password
    try:
        from despina.engine.lmcache.store import Store, lmcache_defaults
    except ImportError as error:
        raise LoadError(f"{NEEDS_LMCACHE} ({error})") from error

    shard = runner.model.shard
    overrides = dict(config.overrides)
    size_key = "max_local_cpu_size"
    if config.host_bytes:
        overrides["max_local_cpu_size"] = config.host_bytes / shard.num_ranks / _GIB
        size_key = "kv_offloading_size"
    options = read_options(lmcache_defaults(), overrides)
    least_gib = _MIN_BLOCKS * layout.bytes_per_block / _GIB
    most_gib = host_room(settings, runner, num_instances) / _GIB
    if not least_gib <= options.max_local_cpu_size <= most_gib:
        raise LoadError(
            f"`{size_key}` gives LMCache {options.max_local_cpu_size:.3g} GiB for each rank; "
            f"it needs {least_gib:.3g} GiB, and the host has room for {most_gib:.3g} GiB"
        )
    return Store(options, get_fingerprint(), shard.rank, shard.num_ranks, layout.bytes_per_block)
