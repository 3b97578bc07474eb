"""Sizes the host's tier of the KV cache, and builds its two halves."""

import logging

import torch

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVPool
from despina.engine.parallel.group import all_reduce_min
from despina.engine.runner.gpu_copier import GpuCopier
from despina.engine.runner.host_memory import Copier, CpuCopier, HostMemory
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.host_tier import HostTier
from despina.engine.system.memory import free_host_bytes
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_MAX_SHARE = 0.8  # of the host's free memory; requests, their media and their grammars need some too
_GIB = 2**30


def open_host_tier(settings: Settings, runner: ModelRunner, num_instances: int) -> list[HostTier]:
    """Give `runner` its host memory, and return the scheduler's half. Warn and return none if it has no use.

    These cases only warn, since a stored model.json of format version 1 may have any size, and must open.
    """
    pool = runner.pool
    layout = pool.layout
    if not layout.blocks_per_token:
        logger.warning("The KV cache is not offloaded: %s keeps none", settings.model)
        return []
    num_ranks = settings.tensor_parallel_size
    num_wanted = settings.connectors.host_bytes // num_ranks // layout.bytes_per_block
    num_slots = min(num_wanted, host_room(settings, runner, num_instances) // layout.bytes_per_block)
    if num_ranks > 1:
        num_slots = all_reduce_min(num_slots)
    bytes_per_block = layout.bytes_per_block * num_ranks
    size_gib = num_slots * bytes_per_block / _GIB
    if num_slots < num_wanted:
        message = "The host has room for only %.2f GiB of KV, not %.2f GiB; lower `kv_offloading_size`"
        logger.warning(message, size_gib, settings.connectors.host_bytes / _GIB)
    if not num_slots:
        logger.warning("The KV cache is not offloaded: one block takes %d bytes", bytes_per_block)
        return []

    try:
        copier = open_copier(pool, num_slots, num_ranks)
    except LoadError as error:
        logger.warning("The KV cache is not offloaded: %s", error)
        return []
    runner.copy_jobs.connectors.append(HostMemory(copier))
    num_tokens = num_slots / layout.blocks_per_token
    logger.info("Evicted KV goes to %.2f GiB of host memory, which holds %d tokens", size_gib, num_tokens)
    return [HostTier(num_slots, bytes_per_block)]


def open_copier(pool: KVPool, num_slots: int, num_ranks: int) -> Copier:
    """Return this rank's copier. If any rank cannot have its memory, all of them raise."""
    if not pool.cells.is_cuda:
        return CpuCopier(pool, num_slots)
    copier = None
    problem = "another rank lacks the memory to copy blocks to the host"
    try:
        copier = GpuCopier(pool, num_slots)
    except LoadError as error:
        problem = str(error)
    except torch.OutOfMemoryError:
        problem = "the GPU has no room to stage the copies to the host; make the KV pool smaller"
    is_open_everywhere = num_ranks == 1 or all_reduce_min(int(copier is not None))
    if copier is None:
        raise LoadError(problem)
    if not is_open_everywhere:
        copier.close()
        raise LoadError(problem)
    return copier


def host_room(settings: Settings, runner: ModelRunner, num_instances: int) -> int:
    """Return the bytes of host memory that this rank may take."""
    num_local_ranks = settings.tensor_parallel_size // settings.nnodes
    room = int(_MAX_SHARE * free_host_bytes()) // num_local_ranks
    cells = runner.pool.cells
    if cells.is_cuda:  # what other instances have pinned is no longer free
        return room
    # On a CPU, the pools and the slots of all instances count as free until they are first written to.
    return max(0, room // num_instances - cells.nbytes)
