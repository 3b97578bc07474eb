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

from despina import Engine
from despina.engine import rank
from despina.engine.executor.supervisor import Supervisor
from tests.support.harness import SMALL
from tests.support.server import free_ports

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "transformers.modeling_utils", "transformers.processing_utils"])


def _run_rank(address, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["rank", address]
    rank.main()


def _supervisor_on_a_thread(adapters):
    class OnAThread(Supervisor):
        def __init__(self, own_process):
            super().__init__(own_process=False)

        def begin(self, settings, device, _, num_instances):
            super().begin(settings, device, adapters, num_instances)

    return OnAThread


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
            process = _FORKS.Process(target=_run_rank, args=(f"127.0.0.1:{port}", dict(os.environ)))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        with mock.patch("despina.engine.engine.Supervisor", _supervisor_on_a_thread(adapters or {})):
            engine = Engine(folder, device="cpu", **settings)
        yield stack.enter_context(engine)
