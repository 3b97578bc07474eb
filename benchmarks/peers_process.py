"""Starts, pauses, weighs and stops the processes of a server that is benchmarked."""

import math
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from despina.errors import DespinaError

_START_SECONDS = 900
_BUSY_SECONDS = 120
_LOOK_SECONDS = 0.1
_IDLE_SHARE = 0.25  # of one core


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    all_times = [process.cpu_times() for process in processes]
    return sum(times.user + times.system for times in all_times)


@dataclass
class Server:
    process_id: int  # and that of its process group
    start_seconds: float
    _is_paused: bool = False

    def pause(self) -> None:
        with suppress(ProcessLookupError):  # its next request tells of its death
            os.killpg(self.process_id, signal.SIGSTOP)
        self._is_paused = True

    def resume(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process_id, signal.SIGCONT)
        self._is_paused = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_paused:
                self.resume()
                stack.callback(self.pause)
            else:
                stack.callback(self.wait_until_idle)
            time.sleep(0.1)  # for its overdue timers, and for the last engine's threads to stop spinning
            yield

    def wait_until_idle(self) -> None:
        """Wait for the work that it does between requests, which would slow the next engine."""
        with suppress(psutil.NoSuchProcess):  # its next request tells of its death
            first = psutil.Process(self.process_id)
            processes = [first, *first.children(recursive=True)]
            deadline = time.monotonic() + _BUSY_SECONDS
            before = -math.inf
            while (seconds := _cpu_seconds(processes)) - before > _IDLE_SHARE * _LOOK_SECONDS:
                if time.monotonic() > deadline:
                    raise DespinaError(f"it was still busy after {_BUSY_SECONDS} s without a request")
                before = seconds
                time.sleep(_LOOK_SECONDS)

    def gib(self) -> float:
        """Return the memory of all its processes, with shared pages counted once.

        That is the sum of their PSS. But other programs that map the same library would bear a part of it,
        so a file counts at least as much as any one process has of it.
        """
        first = psutil.Process(self.process_id)
        shares: Counter[str] = Counter()
        largest: Counter[str] = Counter()
        for process in (first, *first.children(recursive=True)):
            for mapping in process.memory_maps():
                shares[mapping.path] += mapping.pss
                largest[mapping.path] = max(largest[mapping.path], mapping.rss)
        return sum(max(shares[path], largest[path]) for path in shares) / 2**30


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [opened.getsockname()[1] for opened in sockets]


def _is_ready(http: httpx.Client, url: str) -> bool:
    try:
        # Triton's shutdown waits for open connections.
        return http.get(url, headers={"Connection": "close"}).is_success
    except httpx.TransportError:
        return False


def _stop(process: subprocess.Popen) -> None:
    process.terminate()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGCONT)  # it may be paused
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    with suppress(ProcessLookupError):  # a worker that stayed would slow the next engine
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def server_process(command: list, ready_url: str, log: Path, **variables: str) -> Iterator[Server]:
    """Run `command` in the folder of its `log`, so any paths in it must be absolute."""
    # Each engine picks its own thread count, and none compiles its Python anew at every start.
    dropped = ("OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"CUDA_VISIBLE_DEVICES": "", **variables}
    with log.open("w") as output, httpx.Client(trust_env=False) as http:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=log.parent,  # some write a log of their own there
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while not _is_ready(http, ready_url):
                if process.poll() is not None or time.perf_counter() > start + _START_SECONDS:
                    raise DespinaError(f"it did not start. {log} ends:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield Server(process.pid, time.perf_counter() - start)
        finally:
            _stop(process)
