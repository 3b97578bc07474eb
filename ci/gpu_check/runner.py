"""Run each part in a process group of its own, so that no failure, crash or hang reaches the next."""

import ctypes
import os
import resource
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

from ci.gpu_check import events
from ci.gpu_check.environment import ROOT
from ci.gpu_check.parts import Part
from ci.gpu_check.results import Results

_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


def _prepare_child() -> None:
    """Have the kernel kill the child if the runner is killed, and write no core file of many gigabytes."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _end_group(process: subprocess.Popen) -> None:
    """End `process` and what it started. One that still runs first prints where its threads are."""
    with suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGABRT)
            time.sleep(0.5)
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # it may be stuck in the GPU's driver
        process.wait(20)


def _status_of(exit_code: int | None) -> str:
    if exit_code is None:
        return "timed out"
    return "passed" if exit_code == 0 else "crashed" if exit_code < 0 else "failed"


def _run_part(part: Part, environment: dict[str, str], results: Results) -> None:
    start, status = time.monotonic(), "interrupted"
    results.update(part.name, [], status="running")
    with tempfile.NamedTemporaryFile(buffering=0) as log:
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=environment | part.variables | {events.PATH_VARIABLE: log.name, "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=_prepare_child,
        )
        try:
            while process.poll() is None and (seconds := time.monotonic() - start) < part.limit_seconds:
                if new := events.read_new(log):
                    results.update(part.name, new, seconds=round(seconds, 1))
                time.sleep(_POLL_SECONDS)
            status = _status_of(process.returncode)
        finally:
            state = {"status": status, "exit_code": process.returncode}
            results.update(
                part.name, events.read_new(log), seconds=round(time.monotonic() - start, 1), **state
            )
            _end_group(process)


def run_parts(parts: list[Part], environment: dict[str, str], results: Results) -> bool:
    """Run all `parts`, unless interrupted, and print a summary. Return whether all passed."""
    with suppress(KeyboardInterrupt):
        for part in parts:
            print(f"\n== {part.name}", flush=True)
            _run_part(part, environment, results)
    print(f"\n== Summary\n{results.summary()}", flush=True)
    return results.all_passed
