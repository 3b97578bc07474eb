"""Builds the connector that `kv_transfer_config` calls NixlConnector. Only then is NIXL imported."""

import os
import re
from collections.abc import Callable

import msgspec
import torch
import torch.distributed as dist

from despina.engine.config.kv_transfer import ConnectorConfig
from despina.engine.config.nixl_options import parse_nixl_options
from despina.engine.disaggregation.connector import PeerConnector
from despina.engine.kv_offer import Peer
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import LoadError

_SOURCE = "`kv_transfer_config`: NixlConnector"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_EXPANDABLE_SEGMENTS = re.compile(r"expandable_segments\s*:\s*True")


def open_peer_connector(
    config: ConnectorConfig, get_fingerprint: Callable[[], str], runner: ModelRunner
) -> PeerConnector:
    """Give `runner` the halves that its `kv_role` needs, and return the scheduler's half."""
    _check_pool(config, runner)
    # Without a bound, UCX's list of memory that has been unmapped can grow for as long as an agent is idle.
    os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
    try:
        from despina.engine.disaggregation.agent import PoolMemory
        from despina.engine.disaggregation.leases import Leases
        from despina.engine.disaggregation.reader import Reader
    except ImportError as error:
        raise LoadError(f'{_SOURCE} needs NIXL: pip install "despina[nixl]" ({error})') from error

    options = parse_nixl_options(config.kv_connector_extra_config)
    shard = runner.model.shard
    pool = PoolMemory(runner.pool.block_bytes)
    # Only rank 0 has a scheduler, so the others need not read the weights again.
    fingerprint = get_fingerprint() if shard.rank == 0 else ""
    leases = None
    try:
        if config.kv_role != "kv_consumer":
            leases = Leases(pool, options)
            runner.copy_jobs.connectors.append(leases)
        if config.kv_role != "kv_producer":
            runner.copy_jobs.connectors.append(Reader(pool, options, shard.rank, shard.num_ranks))
    except Exception as error:
        raise LoadError(
            f"{_SOURCE} cannot register the KV pool with {options.backends[0]}: {error}"
        ) from error
    own_ranks = _gather(leases.peer, shard.num_ranks) if leases else []
    return PeerConnector(fingerprint, shard.num_ranks, own_ranks)


def _check_pool(config: ConnectorConfig, runner: ModelRunner) -> None:
    if runner.pool.layout.is_scratch:
        raise LoadError(f"{_SOURCE} has nothing to move, since this model keeps no KV cache")
    device_type = runner.model.device.type
    if config.kv_buffer_device not in (None, device_type):
        raise LoadError(
            f"{_SOURCE} reads straight from pool to pool, and this one is on the {device_type} device; "
            "remove `kv_buffer_device`"
        )
    for variable in _ALLOCATOR_VARIABLES:
        if device_type == "cuda" and _EXPANDABLE_SEGMENTS.search(os.environ.get(variable, "")):
            raise LoadError(
                f"{_SOURCE} needs a pool whose pages stay in place; "
                f"remove `expandable_segments` from {variable}"
            )


def _gather(own: Peer, num_ranks: int) -> list[Peer]:
    """Return every rank's `Peer`. They travel as typed MessagePack, so nothing is unpickled."""
    if num_ranks == 1:
        return [own]
    encoded = torch.frombuffer(bytearray(msgspec.msgpack.encode(own)), dtype=torch.uint8)
    sizes = [torch.tensor([0]) for _ in range(num_ranks)]
    dist.all_gather(sizes, torch.tensor([len(encoded)]))
    peers = []
    for rank, size in enumerate(sizes):
        data = encoded if rank == dist.get_rank() else torch.empty(int(size), dtype=torch.uint8)
        dist.broadcast(data, rank)
        peers.append(msgspec.msgpack.decode(data.numpy().tobytes(), type=Peer))
    return peers
