"""A compiled grammar in its worker process, and the matchers that follow it. For the engine core's thread."""

import itertools
import time
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from despina.engine.config.settings import Settings
from despina.engine.structured_output.worker import Lookahead, too_large, too_slow
from despina.engine.system.fork_server import Worker, WorkerDied, wait_for_any
from despina.errors import DespinaError

# A step waits this long for a grammar's bitmasks, and then goes on without their requests.
_PATIENCE_SECONDS = 0.01
_PATIENCE_PER_MASK = 0.001
_IDLE_PATIENCE_SECONDS = 0.1  # when the step has no other request to sample
_STUCK_SECONDS = 0.25  # past its deadline, a call is not worth finishing for no request
_BLOATED_BYTES = 256 << 20


def cause_of_death(error: WorkerDied, settings: Settings) -> str:
    if error.passed_limit == "time":
        return too_slow(settings.max_grammar_seconds)
    return f"it is nested too deeply, or {too_large(settings.max_grammar_bytes)}"


class Grammar:
    """Its process ends once the last matcher, and the cache of recent grammars, have let go of it."""

    def __init__(
        self, worker: Worker, first_bitmask: bytes, settings: Settings, retire: Callable[[], object]
    ) -> None:
        """`retire` takes the grammar out of that cache."""
        self.worker = worker
        self.first_bitmask = first_bitmask
        self._settings = settings
        self._retire = retire
        self._users = weakref.WeakSet[Matcher]()
        self.deadline: float | None = None  # until when a step waits for the open call; None without one
        self._ids = itertools.count()
        self._matchers = weakref.WeakValueDictionary[int, Matcher]()  # those that the worker knows
        self._is_slow = False
        self._patience = 0.0
        self._failure: str | None = None

    @property
    def is_alive(self) -> bool:
        if self.worker.has_news():
            self.read_bitmasks()
        return self._failure is None

    @property
    def is_bloated(self) -> bool:
        """Whether its process has taken too much memory to be kept with no request."""
        return self.worker.peak_bytes > _BLOATED_BYTES

    def new_matcher(self) -> "Matcher":
        matcher = Matcher(self, next(self._ids), self.first_bitmask)
        self._users.add(matcher)
        return matcher

    def abort(self, matcher: "Matcher") -> None:
        """Note that `matcher`'s request has ended early. Stop a slow call that no other request needs."""
        self._users.discard(matcher)
        is_stuck = self.deadline is not None and time.monotonic() > self.deadline + _STUCK_SECONDS
        if is_stuck and not self._users and not self.worker.has_news():
            self.worker.kill()
            self._retire()

    def request_bitmasks(self, outputs: Mapping["Matcher", np.ndarray]) -> None:
        """Send the worker the tokens of `outputs` that it has not seen. No call may be open."""
        new_tokens = {}
        proposals = {}
        for matcher, output_ids in outputs.items():
            new_tokens[matcher.id] = output_ids[matcher.num_consumed :].tolist()
            matcher.num_consumed = len(output_ids)
            matcher.result = None
            matcher.lookahead, self._matchers[matcher.id] = None, matcher
            if matcher.proposal or matcher.wants_forced:
                proposals[matcher.id] = matcher.proposal
        live = list(self._matchers)
        limit = self._settings.max_grammar_seconds
        self.worker.send(limit, "advance", new_tokens, live, limit, proposals)
        num_masks = len(outputs) + sum(map(len, proposals.values()))
        self._patience = _PATIENCE_SECONDS + _PATIENCE_PER_MASK * num_masks
        self.deadline = time.monotonic() + (0 if self._is_slow else self._patience)

    def read_bitmasks(self) -> None:
        try:
            results = self.worker.receive()
        except DespinaError as error:
            cause = cause_of_death(error, self._settings) if isinstance(error, WorkerDied) else str(error)
            self._failure = self._failure or cause
            results = dict.fromkeys(self._matchers, self._failure)
        self.deadline, self._is_slow = None, self.worker.cpu_seconds > self._patience
        if self.is_bloated:
            self._retire()
        for id_, result in results.items():
            if matcher := self._matchers.get(id_):
                matcher.lookahead = result if isinstance(result, Lookahead) else None
                matcher.is_slow = matcher.wants_forced and matcher.lookahead is None
                matcher.result = result.bitmasks[0] if isinstance(result, Lookahead) else result


class Matcher:
    """One output's position in its grammar. It outlives a preemption."""

    def __init__(self, grammar: Grammar, id_: int, first_bitmask: bytes) -> None:
        self.grammar = grammar
        self.id = id_
        self.num_consumed = 0
        self.result: bytes | str | None = first_bitmask  # a failure's cause, or None while it is computed
        self.proposal: list[int] = []  # to look ahead over, when the next bitmask is computed
        self.wants_forced = False
        self.is_slow = False  # its last bitmask took too long to look ahead
        self.lookahead: Lookahead | None = None

    def result_after(self, output_ids: np.ndarray, depth: int = 0) -> bytes | str | None:
        """Return the result after `output_ids`, whose last `depth` are proposals, if it is known."""
        if self.num_consumed + depth != len(output_ids):
            return None
        if not depth:
            return self.result
        ahead = self.lookahead
        return (
            ahead.bitmasks[depth]
            if ahead and ahead.token_ids[:depth] == output_ids[-depth:].tolist()
            else None
        )

    def forced_after(self, num_tokens: int, last_id: int) -> list[int]:
        """Return what is known to be forced after an output of `num_tokens` that ends in `last_id`."""
        forced = self.lookahead.forced if self.lookahead else []
        depth = num_tokens - self.num_consumed
        if forced and depth == 0:
            return forced[0]
        return (
            forced[depth - 1][1:] if 0 < depth <= len(forced) and forced[depth - 1][:1] == [last_id] else []
        )


def start_bitmasks(outputs: Mapping[Matcher, np.ndarray]) -> dict[Grammar, dict[Matcher, np.ndarray]]:
    """Start bringing each matcher up to its output, unless its grammar is busy. Return those behind."""
    missing: dict[Grammar, dict[Matcher, np.ndarray]] = {}
    for matcher, output_ids in outputs.items():
        if matcher.result_after(output_ids) is None:
            missing.setdefault(matcher.grammar, {})[matcher] = output_ids
    for grammar, wanted in missing.items():
        if grammar.deadline is None:
            grammar.request_bitmasks(wanted)
    return missing


def compute_bitmasks(outputs: Mapping[Matcher, np.ndarray], has_other_work: bool) -> None:
    """Bring each matcher up to its output, all grammars side by side. A slow one may be left behind."""
    idle_deadline = time.monotonic() + _IDLE_PATIENCE_SECONDS
    while missing := start_bitmasks(outputs):
        deadline = max(grammar.deadline or 0 for grammar in missing)
        if not has_other_work and sum(map(len, missing.values())) == len(outputs):
            deadline = max(deadline, idle_deadline)
        grammars = {grammar.worker: grammar for grammar in missing}
        if not (ready := wait_for_any(list(grammars), deadline - time.monotonic())):
            return
        for worker in ready:
            grammars[worker].read_bitmasks()
