"""Runs the engine core's busy loop: handles the frontend's messages, steps, and sends the outputs back."""

import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from despina.engine.executor.control import Answer, Control
from despina.engine.executor.core import IDLE_STEP_SECONDS, EngineCore
from despina.engine.executor.held_steps import HOLD_SECONDS, HeldSteps
from despina.engine.executor.messages import Ended, FromCore, Load, Stop, ToCore, Vocabulary
from despina.engine.kv_cache.backing import BlockBacker
from despina.engine.request import Abort, EngineCoreOutputs, Request, RequestBatch
from despina.engine.scheduler.limits import Ready
from despina.engine.structured_output.compiler import Compilation, GrammarCompiler
from despina.engine.system.cores import CoreShare
from despina.errors import DespinaError, describe

logger = logging.getLogger(__name__)

# Start-up's function that loads a core. Its second argument is called with the cause if a rank is lost.
CoreLoader = Callable[[Load, Callable[[str], None]], EngineCore]


class _Prepared(NamedTuple):
    """A control message whose command the ranks have prepared, or refused."""

    call_id: int
    refusal: Future[str]


class EngineCoreServer:
    """Loads an engine core and steps it, until it is stopped or fails."""

    def __init__(
        self, load_core: CoreLoader, send: Callable[[FromCore], None], cores: CoreShare | None = None
    ) -> None:
        self.inbox: SimpleQueue[ToCore | Compilation | _Prepared] = SimpleQueue()
        self.core: EngineCore | None = None
        self.step_start: float | None = None  # None between steps
        self._load_core = load_core
        self._send = send
        self._cores = cores

    def receive(self, message: ToCore) -> None:
        """Queue `message` for the core. The calling thread stages a request's pixels, so no step has to."""
        if isinstance(message, RequestBatch):
            for request in message.requests:
                self.inbox.put(request)
            return
        core = self.core
        if core and isinstance(message, Request) and message.prompt.all_media:
            prompt = message.prompt.with_media(core.runner.encoder_cache.stage)
            message = replace(message, prompt=prompt)
        self.inbox.put(message)

    def serve(self) -> None:
        """Run the core on the calling thread. The last message that this sends is `Ended`."""
        cause = "the engine was closed"
        try:
            load = self.inbox.get()
            if isinstance(load, Load):
                self._load_and_run(load)
        except Exception as error:
            cause = describe(error)
            if not isinstance(error, DespinaError):
                logger.exception("The engine core failed")
        self.core = None
        # On a thread, the process lives on: give the memory back to the GPU, if that still works.
        is_on_thread = threading.current_thread() is not threading.main_thread()
        if is_on_thread and torch.cuda.is_initialized():
            gc.collect()
            with suppress(Exception):
                torch.cuda.empty_cache()
        self._send(Ended(cause))

    def _load_and_run(self, load: Load) -> None:
        self.core = self._load_core(load, self._report_rank_loss)
        with closing(self.core.commands), closing(self.core.runner.copy_jobs):
            while load.commands:  # they hold whole files, so none is kept
                self.core.carry_out(load.commands.pop(0))
            vocabulary = self.inbox.get()
            if not isinstance(vocabulary, Vocabulary):
                return
            is_on_cpu = self.core.runner.model.device.type == "cpu"
            grammars = GrammarCompiler(
                load.settings,
                vocabulary.tokenizer_json,
                vocabulary.end_token_ids,
                on_compiled=self.inbox.put,
                outer_type=vocabulary.outer_type,
                is_lazy=is_on_cpu,  # where the model needs the same memory
            )
            held = HeldSteps(self._send, HOLD_SECONDS if load.holds_steps and is_on_cpu else 0.0)
            with closing(grammars):
                self._run(self.core, grammars, held)

    def _run(self, core: EngineCore, grammars: GrammarCompiler, held: HeldSteps) -> None:
        model = core.runner.model
        is_alone_on_cpu = model.device.type == "cpu" and not core.leads_ranks
        cores = self._cores if is_alone_on_cpu else None
        speculates = core.speculator is not None
        self._send(Ready(core.context_length, core.scheduler.limits, model.can_generate, speculates))
        backer = BlockBacker(core.runner.pool, core.scheduler.pool)
        while self._wait_for_work(core, grammars, cores, held, backer):
            if cores:
                cores.work()
            start = time.monotonic()
            self.step_start = start
            output = core.step()
            self.step_start = None
            held.add(output, time.monotonic() - start)

    def _wait_for_work(
        self,
        core: EngineCore,
        grammars: GrammarCompiler,
        cores: CoreShare | None,
        held: HeldSteps,
        backer: BlockBacker,
    ) -> bool:
        """Handle messages until a step is due. Return False if the core is to stop instead."""
        timeout = IDLE_STEP_SECONDS if core.leads_ranks else None
        while not (core.scheduler.has_work and self.inbox.empty()):
            held.flush()  # a new request's prompt may make the next step long
            if cores and not core.scheduler.has_work:
                cores.rest()
            if self.inbox.empty() and backer.back_next():
                continue
            try:
                message = self.inbox.get(timeout=timeout)
            except Empty:
                break
            if isinstance(message, Stop):
                return False
            self._handle(message, core, grammars)
        return True

    def _report_rank_loss(self, cause: str) -> None:
        """Send `Ended` from another thread, as a step may hang. The frontend then kills this process."""
        self._send(Ended(cause))

    def _handle(
        self, message: ToCore | Compilation | _Prepared, core: EngineCore, grammars: GrammarCompiler
    ) -> None:
        match message:
            case Request():
                self._add_request(message, core, grammars)
            case Compilation():
                requests, failures = grammars.finish(message)
                for request in requests:
                    core.scheduler.add(request)
                if failures:
                    self._send(EngineCoreOutputs([], failures))
            case Abort(request_id):
                core.scheduler.remove(request_id)
                grammars.abort(request_id)
            case Control(call_id, command):
                preparation = core.commands.prepare(command)
                preparation.add_done_callback(lambda done: self.inbox.put(_Prepared(call_id, done)))
            case _Prepared(call_id, preparation):
                refusal = preparation.result()  # it raises only if the ranks have lost each other
                if not refusal:
                    core.apply_command()
                self._send(Answer(call_id, refusal))

    def _add_request(self, request: Request, core: EngineCore, grammars: GrammarCompiler) -> None:
        """Schedule `request`. If its grammar has yet to be compiled, it comes back with a `Compilation`."""
        processors = request.logits_processors
        if not (processors and processors.grammar):
            core.scheduler.add(request)
            return
        with_matcher = grammars.add(request, processors.grammar)
        if with_matcher:
            core.scheduler.add(with_matcher)
