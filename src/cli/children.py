"""The two children of `despina serve`: Triton, with all that it starts, and the gateway."""

import ctypes
import os
import re
import secrets
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from despina.backend.lifeline import ADDRESS_VARIABLE
from despina.cli.stubs import Stubs
from despina.engine.system.lifetime import die_with_parent

GATEWAY_NAME = "despina-gateway"  # as `ps -e` and `top` show it
_OTHER_BACKEND = re.compile(r"/libtriton_(?!python\.so)\w+\.so")
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so as to see its end and its status."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, int]:
    """Collect the children that have ended, adopted ones too. Return their exit statuses by process id."""
    statuses = {}
    with suppress(ChildProcessError):
        while True:
            process_id, status = os.waitpid(-1, os.WNOHANG)
            if process_id == 0:
                break
            statuses[process_id] = os.waitstatus_to_exitcode(status)
    return statuses


def _fork(run: Callable[[], None], blocked: set[signal.Signals]) -> int:
    """Call `run` in a child that dies with this process, and that the `blocked` signals never reach."""
    parent_id = os.getpid()
    process_id = os.fork()
    if process_id:
        return process_id
    try:
        die_with_parent(parent_id)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        run()
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Gateway:
    """The gateway's process, run after run. SIGTERM drains it, and Ctrl-C is left to its parent."""

    def __init__(self, listener: socket.socket, serve: Callable[[], None]) -> None:
        self._listener = listener  # kept open here, so that clients wait while the gateway restarts
        self._serve = serve
        self.process_id: int | None = None  # None while it does not run
        self.start_time = 0.0

    def start(self, stubs: Stubs) -> None:
        def become_gateway() -> None:
            stubs.close()  # the child's copies of the sockets
            ctypes.CDLL(None).prctl(_PR_SET_NAME, GATEWAY_NAME.encode(), 0, 0, 0)
            self._serve()

        self.process_id = _fork(become_gateway, blocked={signal.SIGINT})
        self.start_time = time.monotonic()

    def drain(self) -> None:
        """Tell it to finish its open requests and exit. The port closes when it does."""
        self._listener.close()
        if self.process_id is not None:
            os.kill(self.process_id, signal.SIGTERM)

    def kill(self) -> None:
        if self.process_id is not None:
            os.kill(self.process_id, signal.SIGKILL)
            os.waitpid(self.process_id, 0)
            self.process_id = None


@dataclass(frozen=True)
class TritonCommand:
    """How to start tritonserver, and what its supervisor must know of its flags."""

    words: list[str]
    environment: dict[str, str]
    is_explicit: bool  # whether its API loads and unloads models
    metrics_port: str | None
    region_prefix: str  # of the names of the Python backend's shared memory


class Triton:
    """One run of tritonserver, in a session of its own. SIGINT stops it in order."""

    def __init__(self, command: TritonCommand, outlasts_sigterm: bool) -> None:
        """With `outlasts_sigterm`, a SIGTERM to every process leaves it serving, for the gateway's sake."""
        self.stubs = Stubs()
        self.ready_since: float | None = time.monotonic()  # None while its first models load
        self._has_served = False
        self._is_gone = False
        self._metrics_port = command.metrics_port
        self._region_prefix = f"{command.region_prefix}{secrets.token_hex(4)}_"
        words = [*command.words, f"--backend-config=python,shm-region-prefix-name={self._region_prefix}"]
        environment = command.environment | {ADDRESS_VARIABLE: self.stubs.address}

        def become_triton() -> None:
            os.setsid()
            os.execve(words[0], words, environment)

        self.process_id = _fork(become_triton, blocked={signal.SIGTERM} if outlasts_sigterm else set())
        self.status: int | None = None  # once it has ended and been collected

    def note_progress(self) -> None:
        """Keep `ready_since` up to date with the stubs' reports."""
        if self._has_served:
            return
        if self.stubs.reports("loading"):
            self.ready_since = None
        elif self.stubs.reports("ready"):
            self.ready_since = time.monotonic()
            self._has_served = True

    def has_exited(self) -> bool:
        """Return whether it has ended, without collecting it."""
        return os.waitid(os.P_PID, self.process_id, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def has_clients(self) -> bool:
        """Return whether anyone but a reader of metrics is connected. If not, no request can be open."""
        try:
            sockets = psutil.Process(self.process_id).net_connections("all")
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return not self.has_exited()
        for entry in sockets:
            if entry.family == socket.AF_UNIX:
                if str(entry.laddr).startswith("/"):  # it serves there, and such connections show no state
                    return True
            elif entry.status == psutil.CONN_ESTABLISHED and str(entry.laddr.port) != self._metrics_port:
                return True
        return False

    def may_hold_requests(self) -> bool:
        """Return whether a request may be open. Only Despina's stubs tell, so another model may hold one."""
        if self.stubs.hold_requests():
            return True
        try:
            children = psutil.Process(self.process_id).children()
            living_ids = {child.pid for child in children if child.status() != psutil.STATUS_ZOMBIE}
            mapped = Path(f"/proc/{self.process_id}/maps").read_text(errors="replace")
        except (psutil.Error, OSError):
            return not self.has_exited()
        return bool(living_ids - self.stubs.process_ids() or _OTHER_BACKEND.search(mapped))

    def kill(self) -> dict[int, int]:
        """End all of its processes, and wait until their memory is free. Return their exit statuses."""
        statuses: dict[int, int] = {}
        if self._is_gone:  # and its ids may be another's by now
            return statuses
        self._is_gone = True
        if self.status is None:
            os.kill(self.process_id, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.process_id, 0)[1])
        with suppress(ProcessLookupError, ChildProcessError):
            os.killpg(self.process_id, signal.SIGKILL)
            while True:
                process_id, status = os.waitpid(-self.process_id, 0)
                statuses[process_id] = os.waitstatus_to_exitcode(status)
        self.stubs.close()
        for region in Path("/dev/shm").iterdir():
            if region.name.startswith(self._region_prefix.lstrip("/")):
                region.unlink(missing_ok=True)
        return statuses
