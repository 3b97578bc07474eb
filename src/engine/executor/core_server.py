"""Runs the step loop on the front's messages."""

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

from despina.engine.executor.core import StepLoop, load_step_loop
from despina.engine.executor.messages import Abort, Ended, FromLoop, Load, Ready, Stop, ToLoop
from despina.engine.models.registry import load_family
from despina.engine.runner.sampling.grammar import GrammarCompiler, Matcher
from despina.engine.scheduler.request import Request, StepOutput
from despina.engine.system.cores import CoreShare
from despina.errors import DespinaError, EngineError, describe

logger = logging.getLogger(__name__)

_IDLE_STEP_SECONDS = 1.0  # an empty step shows that the other ranks are still there


class _Compiled(NamedTuple):
    request_id: int


class LoopServer:
    def __init__(self, send: Callable[[FromLoop], None], cores: CoreShare | None = None) -> None:
        self.inbox: SimpleQueue[ToLoop | _Compiled] = SimpleQueue()
        self.loop: StepLoop | None = None
        self.step_start: float | None = None  # None between steps
        self._send, self._cores = send, cores
        self._compiling: dict[int, tuple[Request, Future[Matcher]]] = {}

    def receive(self, message: ToLoop) -> None:
        """Queue `message` for the loop. The calling thread stages a request's pixels, so no step has to."""
        if isinstance(message, Request) and message.prompt.all_media and (loop := self.loop):
            message = replace(message, prompt=message.prompt.with_media(loop.runner.encoder_cache.stage))
        self.inbox.put(message)

    def serve(self) -> None:
        cause = "the engine was closed"
        try:
            if isinstance(load := self.inbox.get(), Load):
                with closing(GrammarCompiler(load.tokenizer_json, load.end_token_ids)) as grammars:
                    self._run(load, grammars)
        except Exception as error:
            cause = describe(error)
            if not isinstance(error, DespinaError):
                logger.exception("The step loop failed")
        self.loop = None
        # On a thread, the process lives on: give the memory back to the GPU, if that still works.
        if threading.current_thread() is not threading.main_thread() and torch.cuda.is_initialized():
            gc.collect()
            with suppress(Exception):
                torch.cuda.empty_cache()
        self._send(Ended(cause))

    def _run(self, load: Load, grammars: GrammarCompiler) -> None:
        family = load_family(load.checkpoint)
        self.loop = loop = load_step_loop(
            family, load.settings, load.device, load.adapters, load.num_instances, self._end_early
        )
        is_alone_on_cpu = loop.runner.model.device.type == "cpu" and not loop.leads_ranks
        cores = self._cores if is_alone_on_cpu else None
        self._send(Ready(loop.context_length, loop.scheduler.limits))
        while True:
            while not (loop.scheduler.has_work and self.inbox.empty()):
                if cores and not loop.scheduler.has_work:
                    cores.rest()
                try:
                    message = self.inbox.get(timeout=_IDLE_STEP_SECONDS if loop.leads_ranks else None)
                except Empty:
                    break
                if not self._take(message, loop, grammars):
                    return
            if cores:
                cores.work()
            self.step_start = time.monotonic()
            output = loop.step()
            self.step_start = None
            if output.rows or output.failures:
                self._send(output)

    def _end_early(self, cause: str) -> None:
        """From another thread, while the loop may hang. The front then ends this process."""
        self._send(Ended(cause))

    def _take(self, message: ToLoop | _Compiled, loop: StepLoop, grammars: GrammarCompiler) -> bool:
        """Returns whether to go on."""
        match message:
            case Request(id=request_id, rules=rules) if rules and rules.grammar:
                future = grammars.compile(rules.grammar)
                self._compiling[request_id] = message, future
                future.add_done_callback(lambda _: self.inbox.put(_Compiled(request_id)))
            case Request():
                loop.scheduler.add(message)
            case _Compiled(request_id) if request_id in self._compiling:
                request, future = self._compiling.pop(request_id)
                if error := future.exception():
                    failure = error if isinstance(error, DespinaError) else EngineError(describe(error))
                    self._send(StepOutput([], {request_id: failure}))
                elif request.rules:
                    loop.scheduler.add(
                        replace(request, rules=replace(request.rules, matcher=future.result()))
                    )
            case Abort(request_id):
                loop.scheduler.remove(request_id)
                if compiling := self._compiling.pop(request_id, None):
                    compiling[1].cancel()
        return not isinstance(message, Stop)
