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
    """Count the ranks on this machine, and check that it has a GPU for each."""
    size = settings.tensor_parallel_size
    num_nodes = settings.nnodes
    if size % num_nodes:
        raise LoadError(f"`tensor_parallel_size` is {size}, which `nnodes` of {num_nodes} does not divide")
    num_local = size // num_nodes
    if device.type == "cuda" and device.index + num_local > torch.cuda.device_count():
        raise LoadError(
            f"`tensor_parallel_size` needs {num_local} GPUs here, from GPU {device.index} on, "
            f"but PyTorch sees {torch.cuda.device_count()}"
        )
    return num_local


def join(store: dist.Store, rank: int, rank_config: RankConfig, device: torch.device) -> None:
    """Join the process group as `rank`, and wait for the others."""
    if rank_config.settings.master_addr.startswith("127."):  # nothing then listens beyond this machine
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "gloo"
    if device.type == "cuda":
        backend = "cpu:gloo,cuda:nccl"  # scheduler outputs still use Gloo
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("group", store),
        rank=rank,
        world_size=rank_config.settings.tensor_parallel_size,
        timeout=LOAD_TIMEOUT,
    )


def all_reduce_min(value: int) -> int:
    """Return the least of all ranks' values. Every rank must call this."""
    agreed = torch.tensor([value])
    dist.all_reduce(agreed, dist.ReduceOp.MIN)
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
    server_socket = _listen(settings)
    host, port = server_socket.getsockname()
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=JOIN_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=server_socket.detach(),
    )
    rank_config = RankConfig(settings, adapters, device.type, num_local, num_blocks)
    store.set("rank_config", msgspec.json.encode(rank_config).decode())

    if device.type == "cpu":  # the ranks share the cores
        num_threads = torch.get_num_threads() // num_local
        torch.set_num_threads(max(1, num_threads))
    first_gpu = device.index or 0
    for rank in range(1, num_local):
        _start_rank(f"{host}:{port}", rank, first_gpu + rank, on_loss)

    if size > num_local:
        logger.info("Waiting for %d ranks to join at %s:%d", size - num_local, host, port)
    try:
        store.wait([f"present/{rank}" for rank in range(1, size)])
    except dist.DistError as error:
        raise LoadError(f"not all {size} ranks joined at {host}:{port} within {JOIN_TIMEOUT}") from error
    join(store, 0, rank_config, device)


def _listen(settings: Settings) -> socket.socket:
    """Open the store's socket. By itself, the store would listen on every interface."""
    port = settings.master_port if settings.nnodes > 1 else 0  # on one machine, any free port will do
    address = (settings.master_addr, port)
    try:
        return socket.create_server(address)
    except OSError as error:
        raise LoadError(f"cannot listen on `master_addr` and `master_port`, {address}: {error}") from error


def _start_rank(address: str, rank: int, gpu: int, on_loss: Callable[[str], None]) -> None:
    """Start a local rank's process, and a thread that reports its exit."""
    command = [sys.executable, "-P", "-m", "despina.engine.rank", address]
    command += [f"--rank={rank}", f"--gpu={gpu}", f"--parent={os.getpid()}"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)

    def watch() -> None:
        status = process.wait()
        on_loss(f"rank {rank} {describe_exit(status)}")

    threading.Thread(target=watch, daemon=True).start()
