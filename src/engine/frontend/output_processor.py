"""The thread that owns every open request's state. Other threads only post events to it."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from despina.engine.executor.messages import Ended, Stop
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.adapters import AdapterRegistry
from despina.engine.frontend.admission import AdmissionController
from despina.engine.frontend.input_workers import EndRequest, InputWorkers, NewInput
from despina.engine.frontend.queue_limits import QueueLimits
from despina.engine.inputs.input_processor import ChildInput, parent_id_of
from despina.engine.outputs.parent_request import ParentRequest
from despina.engine.request import Abort, EngineCoreOutputs, NewToken
from despina.errors import EngineUnavailable, as_despina_error

logger = logging.getLogger(__name__)

Event = ParentRequest | NewInput | EndRequest | EngineCoreOutputs | Ended | Stop
# Between two deliveries. A shorter pause is not worth making.
_MIN_PAUSE_SECONDS = 0.001
_MAX_PAUSE_SECONDS = 0.02


class OutputProcessor:
    """Sends each request's children to the engine core, and turns their tokens into its callback's deltas."""

    def __init__(
        self,
        events: SimpleQueue[Event],
        core: Supervisor,
        workers: InputWorkers,
        admission: AdmissionController,
        adapters: AdapterRegistry,
        joins_tokens: bool,
    ) -> None:
        self._events = events
        self._core = core
        self._workers = workers
        self._admission = admission
        self._adapters = adapters
        self._joins_tokens = joins_tokens
        self._queue_limits = QueueLimits(core.load.settings)
        self.parents: dict[int, ParentRequest] = {}  # the open ones, by id
        self._steps: list[EngineCoreOutputs] = []  # not yet delivered
        self._next_delivery = 0.0
        self._thread = threading.Thread(target=self._run, name="despina-output", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Handle the events that were posted before, and stop."""
        self._events.put(Stop())
        if self._thread is not threading.current_thread():  # the garbage collector may close an engine
            self._thread.join()

    def _run(self) -> None:
        while True:
            timeout = None
            if self._steps:
                timeout = max(0, self._next_delivery - time.monotonic())
            # Take all the events that are there, or else wait for one.
            num_events = max(1, self._events.qsize())
            try:
                for _ in range(num_events):
                    if not self._handle(self._events.get(timeout=timeout)):
                        return
            except Empty:
                pass
            if self._steps and time.monotonic() >= self._next_delivery:
                self._deliver()

    def _handle(self, event: Event) -> bool:
        """Act on `event`, and return whether to go on."""
        match event:
            case EngineCoreOutputs():
                self._steps.append(event)
            case ParentRequest():
                self.parents[event.job.parent_id] = event
            case NewInput(parent_id, child_input) if parent_id in self.parents:
                self._add_input(parent_id, child_input)
            case NewInput(_, child_input) if child_input:  # of a request that has ended
                self._admission.release_pixels(child_input.requests[0].id)
            case EndRequest(parent_id, error):
                self._end(parent_id, error)
            case Ended(cause):
                self._deliver()
                for parent_id in list(self.parents):
                    self._end(parent_id, EngineUnavailable(cause))
        return not isinstance(event, Stop)

    def _add_input(self, parent_id: int, child_input: ChildInput | None) -> None:
        if child_input:
            refusal = self._queue_limits.admit(parent_id, child_input, self.parents)
            if refusal:
                self._admission.release_pixels(child_input.requests[0].id)
                self._end(parent_id, refusal)
                return
        parent = self.parents[parent_id]
        try:
            parent.add_input(child_input)
        except Exception as failure:
            self._end(parent_id, failure)
        else:
            self._advance(parent)

    def _deliver(self) -> None:
        """Deliver the pending steps' tokens, then schedule a pause that leaves the GIL to sending threads."""
        start = time.thread_time()
        steps = self._steps
        self._steps = []
        for parent in self._hand_out(steps):
            self._advance(parent)
        for step in steps:
            for request_id, error in step.failures.items():
                failed = self.parents.get(parent_id_of(request_id))
                if failed and failed.waits_for(request_id):
                    self._end(failed.job.parent_id, error)

        pause = 2 * (time.thread_time() - start)
        if pause > _MIN_PAUSE_SECONDS:
            self._next_delivery = time.monotonic() + min(pause, _MAX_PAUSE_SECONDS)

    def _hand_out(self, steps: list[EngineCoreOutputs]) -> Iterable[ParentRequest]:
        """Give each request its prompt's result and its tokens. Return those that got tokens, in order."""
        by_request: defaultdict[int, list[NewToken]] = defaultdict(list)
        for step in steps:
            for result in step.prompts:
                parent = self.parents.get(parent_id_of(result.request_id))
                if parent:
                    parent.add_prompt(result)
            for token in step.tokens:
                by_request[token.request_id].append(token)

        touched: dict[ParentRequest, None] = {}
        for request_id, tokens in by_request.items():
            self._admission.release_pixels(request_id)
            parent = self.parents.get(parent_id_of(request_id))
            if parent is None:
                continue
            touched[parent] = None
            had_started = parent.has_started
            parent.add_tokens(request_id, tokens)
            if parent.has_started and not had_started:
                self._admission.leave(parent.job.parent_id)
        return touched

    def _advance(self, parent: ParentRequest) -> None:
        """Deliver a request's deltas, ask for its further inputs, and send its messages to the core."""
        try:
            deltas = parent.take_deltas(self._joins_tokens)
            if parent.is_finished:
                self._end(parent.job.parent_id)
            else:
                num_inputs = parent.reserve_inputs()
                if num_inputs:
                    self._workers.prepare(parent.job, num_inputs)
            self._send(parent)
            for delta in deltas:
                parent.callback(delta)
        except Exception as error:
            self._end(parent.job.parent_id, error)

    def _end(self, parent_id: int, error: Exception | None = None) -> None:
        """Forget a request, stop what still runs for it, and report `error`. It may have ended already."""
        parent = self.parents.pop(parent_id, None)
        if parent is None:
            return
        parent.job.end()
        parent.abort()
        self._send(parent)
        self._admission.leave(parent_id)
        self._adapters.release(parent_id)
        if error is not None:
            reported = as_despina_error(error)
            if reported is not error:  # it is none that Despina raises on purpose
                logger.error("A request failed", exc_info=error)
            with suppress(Exception):  # this thread serves every request
                parent.callback(reported)

    def _send(self, parent: ParentRequest) -> None:
        for message in parent.to_core:
            self._core.send(message)
            if isinstance(message, Abort):
                self._admission.release_pixels(message.request_id)
        parent.to_core.clear()
