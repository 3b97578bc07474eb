"""Keeps an engine core running: loads it, passes its messages on, and replaces a process that fails."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from despina.engine.config.settings import Settings
from despina.engine.executor.control import Answer, ControlCalls
from despina.engine.executor.core_client import EngineCoreClient, MPClient
from despina.engine.executor.messages import (
    Description,
    Ended,
    FromCore,
    Load,
    Log,
    Stats,
    Steps,
    ToCore,
    Vocabulary,
)
from despina.engine.request import EngineCoreOutputs
from despina.engine.runner.commands import Command
from despina.engine.scheduler.limits import Ready
from despina.engine.system.lifetime import RestartBudget
from despina.errors import DespinaError, LoadError, describe

logger = logging.getLogger(__name__)


def as_load_error(error: Exception, settings: Settings) -> DespinaError:
    """Return `error` if it is ours, or else a LoadError that names the model."""
    if isinstance(error, DespinaError):
        return error
    return LoadError(f"cannot load {settings.model}: {describe(error)}")


class Supervisor:
    """Owns the client of the current engine core. Call `begin` and then `start` to load the first."""

    def __init__(self, client: EngineCoreClient) -> None:
        self.end_cause: str | None = None  # set once there will be no further engine core
        self.stats = Stats()
        self.num_restarts = 0
        self.is_restarting = False  # requests then wait for the new core to load
        self.on_message: Callable[[FromCore], None] | None = None  # sees each one first, for the metrics
        # While it is held, the core is neither replaced nor stopped. Reentrant: the GC may call `close`.
        self.lock = threading.RLock()
        self._own_process = isinstance(client, MPClient)
        self._calls = ControlCalls()
        self._client = client
        self._reader: threading.Thread | None = None
        self._early_end: Ended | None = None  # if it came in place of the description

    def begin(
        self,
        settings: Settings,
        device: str,
        adapters: Mapping[str, str],
        num_instances: int,
        for_server: bool = False,
    ) -> None:
        """Open the checkpoint. If that fails, the supervisor is closed.

        A core in its own process starts to load at once. One on a thread waits for `start`, since its load
        could not be interrupted if the frontend's failed.

        With `for_server`, the engine process describes a text model, so that this one needs no torch. And
        on a CPU it sends the outputs of quick steps together.
        """
        if settings.log_level:  # the engine core's lines pass through this process's loggers too
            logging.getLogger("despina").setLevel(settings.log_level)
        try:
            # The hub's client takes a third of a second to import, so the process starts first.
            from despina.engine.config.checkpoint import Checkpoint

            checkpoint = Checkpoint.open(settings)
            pinned = checkpoint.pin(settings)
            asks = for_server and self._own_process and not checkpoint.may_take_media
            self.load = Load(
                pinned,
                checkpoint,
                device,
                dict(adapters),
                num_instances,
                asks_description=asks,
                holds_steps=for_server,
            )
        except BaseException as error:
            self.close()
            if isinstance(error, Exception) and not isinstance(error, DespinaError):
                raise as_load_error(error, settings) from error
            raise
        if self._own_process:
            self._client.send(self.load)

    def await_description(self) -> Description:
        """Return what the engine process says of the model. It is empty if that was not asked, or ended."""
        if not self.load.asks_description:
            return Description()
        self.load = self.load._replace(asks_description=False)  # for a restart
        answer = self._read_until_change()
        if isinstance(answer, Description):
            return answer
        assert isinstance(answer, Ended)  # no core is ready before it has the vocabulary
        self._early_end = answer
        return Description()

    def start(self, vocabulary: Vocabulary, post: Callable[[EngineCoreOutputs | Ended], None]) -> Ready:
        """Finish the load. `post` then gets each step's outputs, and `Ended` whenever a core is lost."""
        self._post = post
        self._vocabulary = vocabulary
        if not self._own_process:
            self._client.send(self.load)
        self._client.send(vocabulary)
        ready = self._early_end or self._read_until_change()
        if isinstance(ready, Ended):
            raise LoadError(ready.cause)
        assert isinstance(ready, Ready)
        # Open requests were checked against this KV pool's size, so a restarted core must have the same.
        self.load = self.load._replace(num_blocks=ready.limits.num_blocks)
        self._reader = threading.Thread(target=self._watch, name="despina-supervisor", daemon=True)
        self._reader.start()
        return ready

    def send(self, message: ToCore) -> None:
        self._client.send(message)

    def control(self, command: Command) -> Future[str]:
        """Send `command`. The future has the core's refusal, or is empty. It raises if the core is lost."""
        with self.lock:
            message, refusal = self._calls.open(command)
            if self.end_cause:
                self._calls.fail_all(self.end_cause)
            else:
                self._client.send(message)
        return refusal

    def close(self) -> None:
        with self.lock:
            self.end_cause = self.end_cause or "the engine was closed"
        self._client.close()
        if self._reader and self._reader is not threading.current_thread():
            self._reader.join()

    def _read_until_change(self) -> Description | Ready | Ended:
        """Pass the core's messages on, until it describes the model or says that it has loaded or ended."""
        while True:
            message = self._client.receive()
            if self.on_message:
                self.on_message(message)
            match message:
                case EngineCoreOutputs():
                    self._post(message)
                case Steps(outputs):
                    self._post_each(outputs)
                case Stats():
                    self.stats = message
                case Answer():
                    self._calls.answer(message)
                case Log(logger_name, level, text):
                    logging.getLogger(logger_name).log(level, "%s", text)
                case _:
                    return message

    def _post_each(self, outputs: list[EngineCoreOutputs]) -> None:
        for output in outputs:
            if self.on_message:
                self.on_message(output)
            self._post(output)

    def _watch(self) -> None:
        restarts = RestartBudget()
        ready_since: float | None = time.monotonic()
        while True:
            change = self._read_until_change()
            if isinstance(change, Ready):
                logger.info("The engine has restarted")
                self.is_restarting = False
                ready_since = time.monotonic()
                continue
            assert isinstance(change, Ended)
            may_restart = self._own_process and restarts.allows_restart(ready_since)
            ready_since = None
            self.stats = Stats()
            if not self._replace(change.cause, may_restart):
                return

    def _replace(self, cause: str, may_restart: bool) -> bool:
        """Fail all that waited for the lost core, and start another if allowed. Return whether it has."""
        failed = self._client
        with self.lock:
            if self.end_cause is None:
                outcome = ", and restarts" if may_restart else " for good"
                logger.error("The engine has stopped%s: %s", outcome, cause)
                if may_restart:
                    self._restart(cause)
                else:
                    self.end_cause = cause
            self._calls.fail_all(self.end_cause or cause)
            self._post(Ended(self.end_cause or cause))
        failed.close()
        return self._client is not failed

    def _restart(self, cause: str) -> None:
        try:
            successor = MPClient()
        except OSError as error:
            self.end_cause = f"{cause}, and no new one starts: {error}"
            return
        successor.send(self.load)
        successor.send(self._vocabulary)
        self._client = successor
        self.num_restarts += 1
        self.is_restarting = True
