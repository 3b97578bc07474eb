"""Keeps a step loop running: loads it, passes its messages on, and replaces a child process that fails."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from despina.engine.executor.core_client import EngineCoreClient, InprocClient, MPClient
from despina.engine.executor.messages import Ended, Load, Log, Ready, Stats, ToCore
from despina.engine.scheduler.request import EngineCoreOutputs
from despina.errors import EngineUnavailable, LoadError

logger = logging.getLogger(__name__)

_MAX_RESTARTS = 3  # in a row
_SECONDS_TO_FORGIVE = 300  # of serving, after which earlier failures no longer count
_MAX_STEPS_AT_ONCE = 64
_REST_SECONDS = (0.001, 0.02)  # the shortest that is worth taking, and the longest


class Work(Protocol):
    def end(self, error: Exception) -> None: ...


class Supervisor:
    def __init__(self, own_process: bool) -> None:
        """Starts the process at once, so that it imports while the front gets ready."""
        self.end_cause: str | None = None  # set once there will be no more loop
        self.stats, self.num_restarts = Stats(), 0
        self.lock = threading.RLock()  # under it, the loop is neither replaced nor ended
        self._own_process = own_process
        self._client: EngineCoreClient = MPClient() if own_process else InprocClient()
        self._reader: threading.Thread | None = None

    def start(
        self,
        load: Load,
        deliver: Callable[[list[EngineCoreOutputs]], None],
        open_work: Callable[[], Sequence[Work]],
    ) -> Ready:
        """`deliver` gets all the steps that wait. When a loop is lost, its `open_work` is ended."""
        self._deliver, self._open_work = deliver, open_work
        self._client.send(load)
        if isinstance(ready := self._read_until_change(), Ended):
            raise LoadError(ready.cause)
        # Open requests were checked against this pool, so a new loop must have the same.
        pinned = msgspec.structs.replace(load.settings, num_gpu_blocks_override=ready.limits.num_blocks)
        self._reload = load._replace(settings=pinned)
        self._reader = threading.Thread(target=self._watch, name="despina-output", daemon=True)
        self._reader.start()
        return ready

    def send(self, message: ToCore) -> None:
        self._client.send(message)

    def close(self) -> None:
        with self.lock:
            self.end_cause = self.end_cause or "the engine was closed"
        self._client.close()
        if self._reader and self._reader is not threading.current_thread():
            self._reader.join()

    def _read_until_change(self) -> Ready | Ended:
        steps: list[EngineCoreOutputs] = []
        while True:
            if steps and (len(steps) == _MAX_STEPS_AT_ONCE or not self._client.has_message()):
                self._deliver_and_rest(steps)
                steps = []
            match message := self._client.receive():
                case EngineCoreOutputs():
                    steps.append(message)
                case Stats():
                    self.stats = message
                case Log(logger_name, level, text):
                    logging.getLogger(logger_name).log(level, "%s", text)
                case _:
                    self._deliver(steps)
                    return message

    def _deliver_and_rest(self, steps: list[EngineCoreOutputs]) -> None:
        """The rest leaves the interpreter to those who send the tokens on. Steps that pile up cost less."""
        start = time.thread_time()
        self._deliver(steps)
        shortest, longest = _REST_SECONDS
        if (rest := 2 * (time.thread_time() - start)) > shortest:
            time.sleep(min(rest, longest))

    def _watch(self) -> None:
        num_failures, ready_since = 0, time.monotonic()
        while True:
            if isinstance(change := self._read_until_change(), Ready):
                logger.info("The engine has restarted")
                ready_since = time.monotonic()
                continue
            num_failures = 1 if time.monotonic() - ready_since > _SECONDS_TO_FORGIVE else num_failures + 1
            ready_since, self.stats = float("inf"), Stats()
            if not self._replace(
                change.cause, may_restart=self._own_process and num_failures <= _MAX_RESTARTS
            ):
                return

    def _replace(self, cause: str, may_restart: bool) -> bool:
        failed, successor = self._client, None
        with self.lock:
            if self.end_cause is None:
                logger.error(
                    "The engine has stopped%s: %s", ", and restarts" if may_restart else " for good", cause
                )
                try:
                    successor = MPClient() if may_restart else None
                except OSError as error:
                    cause += f", and no new one starts: {error}"
                if successor:
                    self._client, self.num_restarts = successor, self.num_restarts + 1
                    successor.send(self._reload)
                else:
                    self.end_cause = cause
            lost, cause = self._open_work(), self.end_cause or cause
        for work in lost:
            work.end(EngineUnavailable(cause))
        failed.close()
        return successor is not None
