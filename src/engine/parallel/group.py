"""Forms the process group: rank 0 hosts torch's rendezvous store, and starts the ranks of its machine."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist

from despina.engine.config.settings import Settings
from despina.engine.system.lifetime import describe_exit
from despina.errors import LoadError

logger = logging.getLogger(__name__)

# Ranks wait for each other while they load. Once they serve, rank 0's step timeout comes first.
LOAD_TIMEOUT = timedelta(hours=1)
JOIN_TIMEOUT = timedelta(minutes=10)


class RankConfig(msgspec.Struct):
    """What a rank needs in order to load. It travels as JSON."""

    settings: Settings
    adapters: dict[str, str]
    device_type: str
    num_local_ranks: int
    num_blocks: int | None = None  # of the KV pool, for a restart


def _local_ranks(settings: Settings, device: torch.device) -> int:
    size = settings.tensor_parallel_size
    num_nodes = settings.nnodes
    if size % num_nodes:
        raise LoadError(f"`tensor_parallel_size` is {size}, which `nnodes` of {num_nodes} does not divide")
    if device.type == "cuda" and device.index + size // num_nodes > torch.cuda.device_count():
        raise LoadError(
            f"`tensor_parallel_size` needs {size // num_nodes} GPUs here, from GPU {device.index} on, "
            f"but PyTorch sees {torch.cuda.device_count()}"
        )
    return size // num_nodes


def join(store: dist.Store, rank: int, rank_config: RankConfig, device: torch.device) -> None:
    if rank_config.settings.master_addr.startswith("127."):  # nothing then listens beyond this machine
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",  # scheduler outputs always use Gloo
        store=dist.PrefixStore("group", store),
        rank=rank,
        world_size=rank_config.settings.tensor_parallel_size,
        timeout=LOAD_TIMEOUT,
    )


def all_reduce_min(value: int) -> int:
    dist.all_reduce(agreed := torch.tensor([value]), dist.ReduceOp.MIN)
    return int(agreed)


def host_group(
    settings: Settings,
    adapters: dict[str, str],
    device: torch.device,
    on_loss: Callable[[str], None],
    num_blocks: int | None = None,
) -> None:
    """As rank 0, start the local ranks and wait for all to join. Call `on_loss` if a local one exits."""
    num_local = _local_ranks(settings, device)
    size = settings.tensor_parallel_size
    address = (settings.master_addr, settings.master_port if settings.nnodes > 1 else 0)
    try:
        server_socket = socket.create_server(address)  # by itself, the store would listen on every interface
    except OSError as error:
        raise LoadError(f"cannot listen on `master_addr` and `master_port`, {address}: {error}") from error
    host, port = server_socket.getsockname()
    store = dist.TCPStore(
        host, port, None, True, JOIN_TIMEOUT, wait_for_workers=False, master_listen_fd=server_socket.detach()
    )
    rank_config = RankConfig(settings, adapters, device.type, num_local, num_blocks)
    store.set("rank_config", msgspec.json.encode(rank_config).decode())
    if device.type == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // num_local))
    for rank in range(1, num_local):
        command = [sys.executable, "-P", "-m", "despina.engine.rank", f"{host}:{port}"]
        flags = [f"--rank={rank}", f"--gpu={(device.index or 0) + rank}", f"--parent={os.getpid()}"]
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        process = subprocess.Popen([*command, *flags], stdin=subprocess.DEVNULL, env=environment)
        threading.Thread(target=_watch, args=(process, rank, on_loss), daemon=True).start()
    if size > num_local:
        logger.info("Waiting for %d ranks to join at %s:%d", size - num_local, host, port)
    try:
        store.wait([f"present/{rank}" for rank in range(1, size)])
    except dist.DistError as error:
        raise LoadError(f"not all {size} ranks joined at {host}:{port} within {JOIN_TIMEOUT}") from error
    join(store, 0, rank_config, device)


def _watch(process: subprocess.Popen[bytes], rank: int, on_loss: Callable[[str], None]) -> None:
    on_loss(f"rank {rank} {describe_exit(process.wait())}")
