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
from despina.engine.structured_output.outer_grammar import OuterGrammar
from despina.engine.structured_output.worker import GrammarService
from despina.engine.system.fork_server import ForkServer, Worker, WorkerDied
from despina.errors import DespinaError, InvalidRequest, as_despina_error

_NUM_RECENT = 32  # grammars that stay compiled with no request
# A larger grammar, or one that takes longer, compiles in the slow lane, where it delays no quick one.
_QUICK_BYTES = 1 << 16
_QUICK_SECONDS = 0.25
_NUM_QUICK_THREADS = 8
_CORES_PER_SLOW_THREAD = 4
_WARM_UP = b'{"json": {"properties": {"a": {"items": {"type": "integer"}, "minItems": 2}}}}'
_SPARE_DELAY_SECONDS = 0.1  # so that the fork does not compete with the request that took the last spare


class _GrammarKey(NamedTuple):
    """Tenants compile apart, since a quick answer would show one that another had used the grammar."""

    source: bytes
    tenant: bytes


@dataclass(eq=False)
class Compilation:
    """A grammar that is being compiled, and the requests that wait for it."""

    key: _GrammarKey
    requests: dict[int, Request] = field(default_factory=dict)  # by id
    worker: Worker | None = None
    result: Grammar | DespinaError | None = None


def _thread_pool(num_threads: int, cores: set[int]) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        max_workers=num_threads,
        thread_name_prefix="despina-grammar",
        initializer=os.sched_setaffinity,
        initargs=(0, cores),
    )


class GrammarCompiler:
    """Gives requests their matchers. Its public methods are for the engine core's thread.

    Other threads wait for the workers, and call `on_compiled` with each finished compilation. The engine
    core then passes that to `finish`.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer_json: str,
        end_token_ids: Collection[int],
        on_compiled: Callable[[Compilation], None],
        outer_type: type[OuterGrammar] | None = None,
        is_lazy: bool = False,
    ) -> None:
        """With `is_lazy`, the first grammar waits for the token trie to be built."""
        self._max_seconds = settings.max_grammar_seconds
        self._on_compiled = on_compiled
        self._settings = settings
        self._server = ForkServer(
            GrammarService,
            tokenizer_json,
            end_token_ids,
            settings.max_grammar_bytes,
            outer_type,
            is_lazy=is_lazy,
        )
        self._recent: LRUCache[_GrammarKey, Grammar] = LRUCache(_NUM_RECENT)
        self._in_use = weakref.WeakValueDictionary[_GrammarKey, Grammar]()
        self._compiling: dict[_GrammarKey, Compilation] = {}
        self._awaited: dict[int, Compilation] = {}  # by request id
        self._matchers = weakref.WeakValueDictionary[int, Matcher]()  # by request id
        # This bounds the processes. A request that has to wait for one could not have run yet anyway.
        self._processes = threading.Semaphore(settings.max_num_seqs + 2 * _NUM_RECENT)
        self._spare: list[Worker] = []
        self._keeps_spare = threading.Lock()  # taken for good, by whoever asks for the first spare
        if not is_lazy:
            self._begin_to_keep_spare()
        # The pools get all the cores, since this thread may later be pinned to one.
        cores = os.sched_getaffinity(0)
        num_slow_threads = max(1, len(cores) // _CORES_PER_SLOW_THREAD)
        self._quick = _thread_pool(_NUM_QUICK_THREADS, cores)
        self._slow = _thread_pool(num_slow_threads, cores)

    def add(self, request: Request, source: bytes) -> Request | None:
        """Return `request` with a matcher if its grammar is compiled. Otherwise keep it until it is."""
        key = _GrammarKey(source, request.scope.tenant)
        grammar = self._in_use.get(key)
        if grammar and grammar.is_alive:
            self._remember(key, grammar)
            return self._with_matcher(request, grammar)

        is_new = key not in self._compiling
        job = self._compiling.setdefault(key, Compilation(key))
        self._awaited[request.id] = job
        job.requests[request.id] = request
        if is_new:
            self._submit(job, is_slow=len(source) > _QUICK_BYTES)
        return None

    def finish(self, job: Compilation) -> tuple[list[Request], dict[int, DespinaError]]:
        """Return the requests that waited for `job`, with their matchers; or else their errors, by id."""
        requests = [self._forget(request_id) for request_id in list(job.requests)]
        result = job.result
        job.result = None  # an idle engine core still holds its last message
        if result is None or not requests:
            return [], {}
        if isinstance(result, DespinaError):
            return [], {request.id: result for request in requests}
        self._remember(job.key, result)
        ready = [self._with_matcher(request, result) for request in requests]
        return ready, {}

    def abort(self, request_id: int) -> None:
        """Stop any work on a grammar that only this request needs."""
        job = self._awaited.get(request_id)
        if job:
            self._forget(request_id)
            worker = job.worker  # read once, since another thread clears it
            if worker and not job.requests:
                worker.kill()
            return
        matcher = self._matchers.pop(request_id, None)
        if matcher:
            matcher.grammar.abort(matcher)

    def close(self) -> None:
        for request_id in list(self._awaited):
            self.abort(request_id)
        self._processes.release(1 << 10)  # wakes every thread that waits for a process
        self._quick.shutdown(cancel_futures=True)
        self._slow.shutdown(cancel_futures=True)
        for grammar in self._in_use.values():
            grammar.worker.kill()
        self._server.close()
        self._spare.clear()
        self._recent.clear()

    def _remember(self, key: _GrammarKey, grammar: Grammar) -> None:
        self._in_use[key] = grammar
        if not grammar.is_bloated:
            self._recent[key] = grammar

    def _with_matcher(self, request: Request, grammar: Grammar) -> Request:
        assert request.logits_processors is not None
        matcher = grammar.new_matcher()
        self._matchers[request.id] = matcher
        processors = replace(request.logits_processors, matcher=matcher)
        return replace(request, logits_processors=processors)

    def _forget(self, request_id: int) -> Request:
        """Take a request off its compilation's waiting list, and return it."""
        job = self._awaited.pop(request_id)
        request = job.requests.pop(request_id)
        if not job.requests:
            del self._compiling[job.key]
        return request

    def _submit(self, job: Compilation, is_slow: bool) -> None:
        lane = self._slow if is_slow else self._quick
        lane.submit(self._compile, job, is_slow)

    # The methods below run on other threads.

    def _compile(self, job: Compilation, is_slow: bool) -> None:
        seconds = self._max_seconds
        if not is_slow:
            seconds = min(_QUICK_SECONDS, seconds)
        try:
            job.result = self._compile_in_worker(job, is_slow, seconds)
        except WorkerDied as error:
            deserves_more_time = error.passed_limit == "time" and seconds < self._max_seconds
            if deserves_more_time and job.requests:
                self._submit(job, is_slow=True)
                return
            cause = cause_of_death(error, self._settings)
            job.result = InvalidRequest(f"`structured_outputs` cannot be compiled: {cause}")
        except Exception as error:
            # The traceback's frames would keep the worker alive.
            job.result = as_despina_error(error).with_traceback(None)
        self._on_compiled(job)

    def _compile_in_worker(self, job: Compilation, is_slow: bool, seconds: float) -> Grammar | None:
        """Compile in a new worker. Return None if no request wants the grammar any more."""
        with ExitStack() as slot:
            self._processes.acquire()
            slot.callback(self._processes.release)
            if not job.requests:
                return None
            worker = self._take_worker()
            job.worker = worker
            # From here on the worker holds the slot, until it is garbage.
            weakref.finalize(worker, slot.pop_all().close)
        try:
            if not job.requests:  # aborted before there was a worker to kill
                return None
            worker.send(seconds, "compile", job.key.source, is_slow)
            first_bitmask = worker.receive()
            retire = partial(self._recent.pop, job.key, None)
            return Grammar(worker, first_bitmask, self._settings, retire)
        finally:
            job.worker = None

    def _take_worker(self) -> Worker:
        with suppress(IndexError):  # there is no spare
            worker = self._spare.pop()
            self._fork_spare_soon()
            if not worker.has_news():
                return worker
        self._begin_to_keep_spare()
        return self._server.fork()

    def _begin_to_keep_spare(self) -> None:
        if self._keeps_spare.acquire(blocking=False):
            self._fork_spare_soon()

    def _fork_spare_soon(self) -> None:
        """Keep a worker ready. A fork and its page faults take several times as long as a usual schema."""
        timer = threading.Timer(_SPARE_DELAY_SECONDS, self._fork_spare)
        timer.daemon = True
        timer.start()

    def _fork_spare(self) -> None:
        is_slow = False
        with suppress(OSError):
            worker = self._server.fork()
            worker.send(self._max_seconds, "compile", _WARM_UP, is_slow)
            with suppress(DespinaError):  # a real compilation will report it
                worker.receive()
            self._spare.append(worker)
