"""The far side of a ForkServer: the process that forks the workers and watches them, and their own loop.

A worker may be deep in native code that holds the GIL, so it is always stopped from outside.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import socket
import struct
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from despina.engine.system.channel import Channel
from despina.engine.system.lifetime import return_freed_memory
from despina.errors import DespinaError, as_despina_error

_PR_SET_PDEATHSIG = 1
_PR_SET_THP_DISABLE = 41
_CEILING = struct.Struct("qq")  # a worker's process id, and the resident bytes that it may have; 0 for any
_WATCH_MILLISECONDS = 10

Limit = Literal["time", "memory"]


class Call(NamedTuple):
    """A call of one of the service's methods, with its limits."""

    method: str
    arguments: tuple[Any, ...]
    max_cpu_seconds: float
    max_bytes: int | None  # by which the worker may grow in this call


class Answer(NamedTuple):
    """A call's result or error, and what it cost."""

    result: Any = None
    cpu_seconds: float = 0.0
    peak_bytes: int = 0  # the most by which the worker has grown since its start
    passed_limit: Limit | None = None  # if the worker was killed for that


def _resident_bytes(process_id: int) -> int:
    statm = Path(f"/proc/{process_id}/statm").read_text()
    num_pages = int(statm.split()[1])
    return num_pages * resource.getpagesize()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _run(service: object, call: Call) -> Any:
    """Return the call's result, or its error."""
    if isinstance(service, DespinaError):
        return service
    try:
        return getattr(service, call.method)(*call.arguments)
    except Exception as error:
        return as_despina_error(error)


def _answer_next_call(service: object, channel: Channel, ceilings: int, bytes_at_start: int) -> None:
    """Serve one call. Its file and its pixels are freed on return, so an idle worker holds neither."""
    call: Call = channel.receive()
    start = time.process_time()
    if call.max_bytes:
        ceiling = _resident_bytes(os.getpid()) + call.max_bytes
        os.write(ceilings, _CEILING.pack(os.getpid(), ceiling))
    signal.setitimer(signal.ITIMER_PROF, call.max_cpu_seconds)  # its signal kills, even in native code
    result = _run(service, call)
    signal.setitimer(signal.ITIMER_PROF, 0)
    if call.max_bytes:
        os.write(ceilings, _CEILING.pack(os.getpid(), 0))
    channel.send(Answer(result, time.process_time() - start, _peak_bytes() - bytes_at_start))


class _Keeper:
    """Forks a worker for each socket that it is sent. Kills one whose user has left, or that grows too much.

    It measures a worker's memory, where an rlimit would make an allocation fail. PDFium and FFmpeg go on
    after that, and leave a picture or a frame out without a word.
    """

    def __init__(self, service: object, control: socket.socket) -> None:
        self._service = service
        self._control = control
        self._connections: dict[int, socket.socket] = {}  # by the worker's process id
        self._watched: dict[int, int] = {}  # the process id by the descriptor, until the user hangs up
        self._ceilings: dict[int, int] = {}  # by process id, during a call with a limit on memory
        self._too_large: set[int] = set()
        self._ceilings_out, self._ceilings_in = os.pipe()
        os.set_blocking(self._ceilings_out, False)
        self._wakeups, self._signals = socket.socketpair()
        self._signals.settimeout(0)
        self._poll = select.poll()
        for source in (control, self._wakeups, self._ceilings_out):
            self._poll.register(source, select.POLLIN)

    def run(self) -> None:
        """Serve until the control socket closes."""
        signal.set_wakeup_fd(self._signals.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            ready = dict(self._poll.poll(_WATCH_MILLISECONDS if self._ceilings else None))
            for descriptor in ready.keys() & self._watched.keys():
                self._poll.unregister(descriptor)
                os.kill(self._watched.pop(descriptor), signal.SIGKILL)
            self._kill_too_large()
            if self._wakeups.fileno() in ready:
                self._wakeups.recv(4096)
                self._reap()
            if self._control.fileno() in ready:
                _, descriptors, *_ = socket.recv_fds(self._control, 1, 1)
                if not descriptors:
                    signal.set_wakeup_fd(-1)  # its socket closes now, while workers may still end
                    return
                self._fork(socket.socket(fileno=descriptors[0]))

    def _fork(self, connection: socket.socket) -> None:
        keeper_id = os.getpid()
        process_id = os.fork()
        if process_id == 0:
            self._work(connection, keeper_id)
        self._connections[process_id] = connection
        self._watched[connection.fileno()] = process_id
        self._poll.register(connection, select.POLLRDHUP)

    def _work(self, connection: socket.socket, keeper_id: int) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # nobody else would stop it
            for other in (self._control, *self._connections.values()):
                other.close()
            channel = Channel(connection)
            bytes_at_start = _peak_bytes()
            while os.getppid() == keeper_id:
                _answer_next_call(self._service, channel, self._ceilings_in, bytes_at_start)
        finally:
            os._exit(0)

    def _read_ceilings(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                records = os.read(self._ceilings_out, 256 * _CEILING.size)
                for process_id, ceiling in _CEILING.iter_unpack(records):
                    if ceiling:
                        self._ceilings[process_id] = ceiling
                    else:
                        self._ceilings.pop(process_id, None)

    def _kill_too_large(self) -> None:
        self._read_ceilings()
        for process_id, ceiling in self._ceilings.items():
            if _resident_bytes(process_id) > ceiling:
                self._too_large.add(process_id)
                os.kill(process_id, signal.SIGKILL)

    def _reap(self) -> None:
        """Collect the workers that have ended, and tell the user of each that a limit has killed."""
        while self._connections:
            process_id, status = os.waitpid(-1, os.WNOHANG)
            if not process_id:
                return
            self._read_ceilings()
            # A worker that had left its call may have sent half of an answer, which no notice may follow.
            was_in_call = self._ceilings.pop(process_id, None) is not None
            with self._connections.pop(process_id) as connection, contextlib.suppress(OSError):
                if self._watched.pop(connection.fileno(), None):
                    self._poll.unregister(connection)
                if os.waitstatus_to_exitcode(status) == -signal.SIGPROF:
                    Channel(connection).send(Answer(passed_limit="time"))
                elif was_in_call and process_id in self._too_large:
                    Channel(connection).send(Answer(passed_limit="memory"))
            self._too_large.discard(process_id)


def keep_workers(control: socket.socket) -> None:
    """Build the service that `control` names, and fork workers from it until `control` closes."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or a fork's first write copies 2 MiB
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a client must not be able to fill the disk
    build, arguments = Channel(control).receive()
    try:
        service = build(*arguments)
    except Exception as error:
        service = as_despina_error(error)
    del arguments
    return_freed_memory()
    _Keeper(service, control).run()
