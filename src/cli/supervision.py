"""`despina serve`'s own process: it restarts Triton and the gateway when they die, and stops them in order.

It has one thread and no signal handler. Its signals stay blocked, and each turn of a loop takes them. A
blocked signal also reaches process 1 of a container, which the kernel shields from the others.
"""

import math
import os
import signal
import sys
import time
from contextlib import suppress

from despina.cli.children import Gateway, Triton, TritonCommand, adopt_orphans, reap
from despina.engine.system.lifetime import MAX_RESTARTS, STOP_SIGNALS, RestartBudget, describe_exit

LAST_WORDS_SECONDS = 2  # past the timeout, in which the parts end their open requests with an error
_TICK_SECONDS = 0.05
_UNLOAD_SECONDS = 5  # for Triton to begin unloading once it has no clients; it checks once a second
_READING_SECONDS = 10  # for Triton's own clients to read the ends of their replies
_INTERRUPTED = 128 + signal.SIGINT


def _say(text: str) -> None:
    with suppress(OSError):  # Ctrl-C may have ended the reader of a pipe
        print(f"despina: {text}", file=sys.stderr, flush=True)


class _Interrupted(Exception):
    """Ctrl-C came after an earlier signal."""


class Supervision:
    """Runs Triton and the gateway, restarts what fails, and stops them in order."""

    def __init__(self, command: TritonCommand, gateway: Gateway | None, shutdown_timeout: float) -> None:
        self._command = command
        self._gateway = gateway
        self._shutdown_timeout = shutdown_timeout
        self._triton_restarts = RestartBudget()
        self._gateway_restarts = RestartBudget()
        self._has_restarted = False
        self._was_signalled = False
        self._deadline: float | None = None  # set once the server is stopping
        self._failure: str | None = None
        self._last_request_time = -math.inf  # when Triton, told to stop, last may have held a request

    def run(self) -> int:
        """Serve until a signal or a failure, and return the exit status. No process outlives this call."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        adopt_orphans()
        self._start_triton()
        try:
            if self._gateway:
                self._gateway.start(self._triton.stubs)
            while self._deadline is None:
                self._tick()
            self._stop_gateway()
            self._stop_triton()
        except _Interrupted:
            _say("stopping at once")
            return _INTERRUPTED
        finally:
            if self._gateway:
                self._gateway.kill()
            self._triton.kill()
        if self._failure:
            _say(f"the server has failed: {self._failure}")
            return 1
        return 0

    def _start_triton(self) -> None:
        self._triton = Triton(self._command, outlasts_sigterm=self._gateway is not None)

    def _tick(self) -> None:
        """Wait a moment, and then deal with whatever has happened."""
        time.sleep(_TICK_SECONDS)  # Python's `sigtimedwait` returns a random signal after Ctrl-Z and `fg`
        for number in sorted(STOP_SIGNALS & signal.sigpending()):
            signal.sigwait({number})
            self._on_signal(number)
        if self._triton.status is None:
            self._check_stubs()
        statuses = reap()
        if self._triton.process_id in statuses:
            self._on_triton_exit(statuses[self._triton.process_id])
        if self._gateway and self._gateway.process_id in statuses:
            self._on_gateway_exit(self._gateway, statuses[self._gateway.process_id])

    def _on_signal(self, number: signal.Signals) -> None:
        if self._deadline is None:
            _say(f"{number.name}: stopping once open requests end, within {self._shutdown_timeout:g} s")
            self._begin_to_stop()
        elif number == signal.SIGINT and self._was_signalled:
            raise _Interrupted
        self._was_signalled = True

    def _begin_to_stop(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._shutdown_timeout + LAST_WORDS_SECONDS

    def _fail(self, cause: str) -> None:
        """Stop in order, so that what still works finishes its requests, and then exit with a failure."""
        if self._failure is None:
            self._failure = cause
            _say(f"{cause}; stopping")
        self._begin_to_stop()

    def _check_stubs(self) -> None:
        triton = self._triton
        dead = triton.stubs.update()
        triton.note_progress()
        if dead and triton.has_exited():  # which is why they have ended
            return
        for stub in dead:
            part = f"the Python process (stub) of the model {stub.report.model!r}"
            if stub.report.state == "loading":
                _say(f"{part} died while it loaded")  # Triton notices this itself, and fails the load
                continue
            # Triton would leave the stub's requests open for ever. Only its own end can fail them.
            status = triton.kill().get(stub.process_id)
            self._replace_triton(f"{part} {'died' if status is None else describe_exit(status)}")
            return
        for report in triton.stubs.reports("failed"):
            if not (report.unloads_itself and self._command.is_explicit):
                self._fail(f"the engine of the model {report.model!r} has failed for good: {report.cause}")

    def _on_triton_exit(self, status: int) -> None:
        self._triton.status = status
        self._triton.kill()
        cause = f"Triton {describe_exit(status)}"
        if status == 0 or -status in STOP_SIGNALS:  # it handles no signal until its models have loaded
            if self._deadline is None:
                _say(f"{cause}; stopping")
            self._begin_to_stop()
        elif status < 0:
            self._replace_triton(cause)
        elif self._deadline is None or self._may_cut_replies():
            self._fail(f"{cause} (its log says why)")  # such as a model that cannot load, or a port in use

    def _replace_triton(self, cause: str) -> None:
        """Start Triton again, if that can bring back what it served."""
        ready_since = self._triton.ready_since
        if self._deadline is not None:
            self._fail(cause)
        elif ready_since is None and not self._has_restarted:
            self._fail(f"{cause} before its models had loaded")
        elif self._command.is_explicit:
            self._fail(f"{cause}, and a new Triton would lack the models that were loaded through its API")
        elif not self._triton_restarts.allows_restart(ready_since):
            self._fail(f"{cause}, after {MAX_RESTARTS} restarts in a row")
        else:
            _say(f"{cause}; restarting Triton")
            self._has_restarted = True
            self._start_triton()

    def _on_gateway_exit(self, gateway: Gateway, status: int) -> None:
        gateway.process_id = None
        cause = f"the gateway {describe_exit(status)}"
        if self._deadline is not None:
            if status not in (0, -signal.SIGTERM):  # it handles no signal until it has started
                self._fail(cause)
        elif self._gateway_restarts.allows_restart(gateway.start_time):
            _say(f"{cause}; restarting it")
            gateway.start(self._triton.stubs)
        else:
            self._fail(f"{cause}, after {MAX_RESTARTS} restarts in a row")

    def _is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _may_cut_replies(self) -> bool:
        return time.monotonic() - self._last_request_time < _READING_SECONDS

    def _stop_gateway(self) -> None:
        """Drain the gateway first. An open request of its may yet make new calls to Triton."""
        if self._gateway is None:
            return
        self._gateway.drain()
        while self._gateway.process_id is not None and not self._is_overdue():
            self._tick()
        self._gateway.kill()

    def _stop_triton(self) -> None:
        triton = self._triton
        if triton.status is not None:
            return
        os.kill(triton.process_id, signal.SIGINT)
        signal_time = time.monotonic()
        last_client_time = signal_time
        while triton.status is None:
            now = time.monotonic()
            has_clients = triton.has_clients()
            if has_clients:
                last_client_time = now
                if triton.may_hold_requests():
                    self._last_request_time = now
            if self._is_overdue():
                if has_clients and self._may_cut_replies():
                    self._fail(f"Triton had requests after {self._shutdown_timeout:g} s (--shutdown-timeout)")
                return
            # Triton waits for every connection to its HTTP port to close, and for every gRPC stream.
            if has_clients and now - signal_time > _READING_SECONDS and not self._may_cut_replies():
                _say("Triton's clients have no request open, but stay connected; ending it")
                return
            # Triton waits for a load to end. And 2.51 never unloads a model if a cancellation has crossed
            # a last response. Without a client, nobody gains from that wait.
            is_held_up = bool(triton.stubs.reports("loading", "ready", "failed"))
            if is_held_up and now - last_client_time > _UNLOAD_SECONDS:
                _say("Triton has no clients left, but does not unload its models; ending it")
                return
            self._tick()
