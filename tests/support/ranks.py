"""An engine on several ranks, in real processes that are quick to start.

Rank 0 runs on a thread of the test's process. Each other rank is a fork of a process that has already
imported the libraries, and joins as one from another machine would.
"""

import multiprocessing
import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch.distributed as dist

from despina.engine import engine as library
from despina.engine import rank
from despina.engine.executor.core_client import InprocClient
from despina.engine.executor.supervisor import Supervisor
from despina.engine.startup.engine_core import load_requested_core
from tests.support.harness import SMALL
from tests.support.server import free_ports

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "transformers.modeling_utils", "transformers.processing_utils"])


def _run_rank(address, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["rank", address]
    rank.main()


def _load_on_a_thread(folder, stored_adapters, settings):
    """The library would give rank 0 a process of its own, and takes no multi_lora.json."""

    class WithAdapters(Supervisor):
        def begin(self, settings, device, adapters, num_instances):
            super().begin(settings, device, stored_adapters, num_instances)

    with (
        mock.patch.object(library, "Supervisor", WithAdapters),
        mock.patch.object(library, "MPClient", lambda: InprocClient(load_requested_core)),
    ):
        return library.Engine(folder, device="cpu", **settings)


def _leave_group():
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def engine_on_ranks(folder, num_ranks=2, adapters=None, **settings):
    """`adapters` are those of a multi_lora.json."""
    (port,) = free_ports(1)
    group = {"tensor_parallel_size": num_ranks, "nnodes": num_ranks, "master_port": port}
    settings = SMALL | {"max_num_batched_tokens": 29} | group | settings
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))  # joining a group sets variables
        stack.callback(_leave_group)
        for _ in range(1, num_ranks):
            process = FORKS.Process(target=_run_rank, args=(f"127.0.0.1:{port}", dict(os.environ)))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield stack.enter_context(_load_on_a_thread(folder, adapters or {}, settings))
