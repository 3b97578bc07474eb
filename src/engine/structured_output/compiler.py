"""Compiles requests' grammars while the engine core goes on stepping, each distinct grammar once."""

import os
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from despina.engine.config.settings import Settings
from despina.engine.request import Request
from despina.engine.structured_output.grammar import Grammar, Matcher, cause_of_death
from despina.engine.structured_output.worker import GrammarService
from despina.engine.system.fork_server import ForkServer, Worker, WorkerDied
from despina.errors import DespinaError, InvalidRequest, as_despina_error

_NUM_RECENT = 32  # grammars that stay compiled with no request
# A larger grammar, or one that takes longer, compiles in the slow lane, where it delays no quick one.
_QUICK_BYTES = 1 << 16
_QUICK_SECONDS = 0.25
_NUM_QUICK_THREADS = 8
_WARM_UP = b'{"json": {"properties": {"a": {"items": {"type": "integer"}, "minItems": 2}}}}'
_SPARE_DELAY_SECONDS = 0.1  # so that the fork does not compete with the request that took the last spare


class _Wanted(NamedTuple):
    """A grammar's key. Tenants compile apart, since the time would show that another had used it."""

    source: bytes
    tenant: bytes


@dataclass(eq=False)
class Compilation:
    wanted: _Wanted
    requests: dict[int, Request] = field(default_factory=dict)  # that wait for it, by id
    worker: Worker | None = None
    result: Grammar | DespinaError | None = None


class GrammarCompiler:
    """For the engine core's thread. Other threads wait for the workers, and call `on_compiled`."""

    def __init__(
        self,
        settings: Settings,
        tokenizer_json: str,
        end_token_ids: Collection[int],
        on_compiled: Callable[[Compilation], None],
    ) -> None:
        self._max_seconds = settings.max_grammar_seconds
        self._on_compiled = on_compiled
        self._settings = settings
        self._server = ForkServer(GrammarService, tokenizer_json, end_token_ids, settings.max_grammar_bytes)
        self._recent: LRUCache[_Wanted, Grammar] = LRUCache(_NUM_RECENT)
        self._in_use = weakref.WeakValueDictionary[_Wanted, Grammar]()
        self._compiling: dict[_Wanted, Compilation] = {}
        self._awaited: dict[int, Compilation] = {}  # by request id
        self._matchers = weakref.WeakValueDictionary[int, Matcher]()  # likewise
        # Bounds the processes. A request that has to wait for one could not have run yet anyway.
        self._processes = threading.Semaphore(settings.max_num_seqs + 2 * _NUM_RECENT)
        self._spare: list[Worker] = []
        self._fork_spare_soon()
        cores = os.sched_getaffinity(0)  # all of them: this thread may later be pinned to one
        self._quick, self._slow = (
            ThreadPoolExecutor(count, "despina-grammar", os.sched_setaffinity, (0, cores))
            for count in (_NUM_QUICK_THREADS, max(1, len(cores) // 4))
        )

    def add(self, request: Request, source: bytes) -> Request | None:
        """Return `request` with a matcher if its grammar is compiled. Otherwise keep it until it is."""
        wanted = _Wanted(source, request.scope.tenant)
        if (grammar := self._in_use.get(wanted)) and grammar.is_alive:
            self._remember(wanted, grammar)
            return self._with_matcher(request, grammar)
        is_new = wanted not in self._compiling
        job = self._awaited[request.id] = self._compiling.setdefault(wanted, Compilation(wanted))
        job.requests[request.id] = request
        if is_new:
            is_slow = len(source) > _QUICK_BYTES
            (self._slow if is_slow else self._quick).submit(self._compile, job, is_slow)
        return None

    def finish(self, job: Compilation) -> tuple[list[Request], dict[int, DespinaError]]:
        """Return the requests that waited for `job`, with their matchers; or else their errors, by id."""
        requests = [self._forget(id_) for id_ in list(job.requests)]
        result = job.result
        job.result = None  # an idle engine core still holds its last message
        if isinstance(result, Grammar) and requests:
            self._remember(job.wanted, result)
            return [self._with_matcher(request, result) for request in requests], {}
        return [], {request.id: result for request in requests if isinstance(result, DespinaError)}

    def abort(self, request_id: int) -> None:
        if job := self._awaited.get(request_id):
            self._forget(request_id)
            if not job.requests and (worker := job.worker):
                worker.kill()
        elif matcher := self._matchers.pop(request_id, None):
            matcher.grammar.abort(matcher)

    def close(self) -> None:
        for request_id in list(self._awaited):
            self.abort(request_id)
        self._processes.release(1 << 10)  # for the threads that wait
        self._quick.shutdown(cancel_futures=True)
        self._slow.shutdown(cancel_futures=True)
        for grammar in self._in_use.values():
            grammar.worker.kill()
        self._server.close()
        self._spare.clear()
        self._recent.clear()

    def _remember(self, wanted: _Wanted, grammar: Grammar) -> None:
        self._in_use[wanted] = grammar
        if not grammar.is_bloated:
            self._recent[wanted] = grammar

    def _with_matcher(self, request: Request, grammar: Grammar) -> Request:
        assert request.logits_processors is not None
        matcher = self._matchers[request.id] = grammar.new_matcher()
        return replace(request, logits_processors=replace(request.logits_processors, matcher=matcher))

    def _forget(self, request_id: int) -> Request:
        job = self._awaited.pop(request_id)
        request = job.requests.pop(request_id)
        if not job.requests:
            del self._compiling[job.wanted]
        return request

    def _compile(self, job: Compilation, is_slow: bool) -> None:
        seconds = self._max_seconds if is_slow else min(_QUICK_SECONDS, self._max_seconds)
        try:
            job.result = self._try(job, is_slow, seconds)
        except WorkerDied as error:
            if error.passed_limit == "time" and seconds < self._max_seconds and job.requests:
                self._slow.submit(self._compile, job, True)
                return
            cause = cause_of_death(error, self._settings)
            job.result = InvalidRequest(f"`structured_outputs` cannot be compiled: {cause}")
        except Exception as error:
            job.result = as_despina_error(error).with_traceback(None)  # whose frames hold the worker
        self._on_compiled(job)

    def _take_worker(self) -> Worker:
        with suppress(IndexError):
            worker = self._spare.pop()
            self._fork_spare_soon()
            if not worker.has_news():
                return worker
        return self._server.fork()

    def _fork_spare_soon(self) -> None:
        """Keep a worker ready. A fork and its page faults take several times as long as a usual schema."""

        def fork() -> None:
            with suppress(OSError):
                (worker := self._server.fork()).send(self._max_seconds, "compile", _WARM_UP, False)
                with suppress(DespinaError):  # a real compilation will report it
                    worker.receive()
                self._spare.append(worker)

        timer = threading.Timer(_SPARE_DELAY_SECONDS, fork)
        timer.daemon = True
        timer.start()

    def _try(self, job: Compilation, is_slow: bool, seconds: float) -> Grammar | None:
        """Compile in a new worker. Return None if no request wants the grammar any more."""
        with ExitStack() as unused:
            self._processes.acquire()
            unused.callback(self._processes.release)
            if not job.requests:
                return None
            job.worker = worker = self._take_worker()
            weakref.finalize(worker, unused.pop_all().close)
        try:
            if not job.requests:  # aborted before there was a worker to kill
                return None
            worker.send(seconds, "compile", job.wanted.source, is_slow)
            retire = partial(self._recent.pop, job.wanted, None)
            return Grammar(worker, worker.receive(), self._settings, retire)
        finally:
            job.worker = None
