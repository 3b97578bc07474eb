"""A tensor-parallel rank other than 0: it joins rank 0, loads its shard, and runs each broadcast step."""

import argparse
import gc
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from despina.engine.system.lifetime import STOP_SIGNALS, die_with_parent, freeze_gc
from despina.errors import LoadError, describe

if TYPE_CHECKING:
    from despina.engine.runner.model_runner import ModelRunner

_GRACE_SECONDS = 10


def follow(address: str, rank: int | None, gpu: int, model: str | None) -> NoReturn:
    """Serve as a rank of the group at `address`. Without a `rank`, take the next one that is free.

    The imports come in stages, since transformers must be told of the checkpoint before it is imported.
    """
    gc.disable()
    import msgspec
    import torch.distributed as dist

    from despina.engine.config.checkpoint import Checkpoint
    from despina.engine.models.transformers.compat import skip_unused_imports
    from despina.engine.parallel.group import JOIN_TIMEOUT, RankConfig, join

    # Ask rank 0 what to load.
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise LoadError(f"{address!r} is not HOST:PORT")
    store = dist.TCPStore(host, int(port), timeout=JOIN_TIMEOUT)
    rank_config = msgspec.json.decode(store.get("rank_config"), type=RankConfig)
    settings = rank_config.settings
    if model:
        settings = msgspec.structs.replace(settings, model=model)
    checkpoint = Checkpoint.open(settings)
    skip_unused_imports(checkpoint)
    from despina.engine.models.registry import load_family
    from despina.engine.ops.slow_paths import PathRecord, recording_paths
    from despina.engine.startup.connectors import open_connectors
    from despina.engine.startup.device import open_device
    from despina.engine.startup.loading import load_runner

    # Join the group, and load this rank's share.
    device = open_device(f"cuda:{gpu}" if rank_config.device_type == "cuda" else "cpu")
    family = load_family(checkpoint)
    if not rank:  # the ranks on rank 0's machine have the first numbers
        num_joined = store.add("joined", 1)
        rank = rank_config.num_local_ranks + num_joined - 1
    if rank >= settings.tensor_parallel_size:
        raise LoadError(f"the group at {address} already has its {settings.tensor_parallel_size} ranks")
    store.set(f"present/{rank}", "")
    join(store, rank, rank_config, device)
    with recording_paths(PathRecord()):
        runner, _ = load_runner(
            family, settings, device, rank_config.adapters, rank=rank, num_blocks=rank_config.num_blocks
        )
        open_connectors(family.checkpoint, settings, runner)
    _run_steps(runner, settings.step_seconds(device.type))


def _run_steps(runner: "ModelRunner", max_step_seconds: float) -> NoReturn:
    from despina.engine.parallel.commands import CommandRunner
    from despina.engine.parallel.group import JOIN_TIMEOUT
    from despina.engine.parallel.rank_runner import Signal, receive_step
    from despina.engine.runner.step import Step

    commands = CommandRunner(runner)
    freeze_gc()
    timeout = JOIN_TIMEOUT.total_seconds()  # rank 0 may still have a draft to set up
    while True:
        # Rank 0 broadcasts a step each second, even when idle. SIGALRM kills us even inside a collective.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        scheduled = receive_step()
        timeout = max_step_seconds + _GRACE_SECONDS
        if isinstance(scheduled, Signal):
            commands.follow(scheduled)
            continue
        runner.launch(Step(scheduled))


def main() -> None:
    """Run a rank that rank 0 or torchrun has started."""
    parser = argparse.ArgumentParser(prog="torchrun ... -m despina.engine.rank", description=__doc__)
    parser.add_argument("address", metavar="HOST:PORT", help="the model's `master_addr` and `master_port`")
    parser.add_argument("--model", help="where the checkpoint is here, if not where rank 0 has it")
    local_rank = os.environ.get("LOCAL_RANK", "0")  # torchrun sets it
    parser.add_argument("--gpu", type=int, default=local_rank, help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.parent:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # they may come to all; the parent ends us
        die_with_parent(arguments.parent)
    logging.basicConfig(level=logging.WARNING)
    try:
        follow(arguments.address, arguments.rank, arguments.gpu, arguments.model)
    except Exception as error:
        print(f"despina: this rank has stopped: {describe(error)}", file=sys.stderr, flush=True)
        os._exit(1)  # a broken group can hang an orderly exit; torchrun starts a failed rank again


if __name__ == "__main__":
    main()
