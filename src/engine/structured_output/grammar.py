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
_STUCK_SECONDS = 0.25  # a call that is this far past its deadline is stopped, if no request needs it
_BLOATED_BYTES = 256 << 20


def cause_of_death(error: WorkerDied, settings: Settings) -> str:
    """Tell a client why its grammar's worker died. llguidance aborts when its stack or memory runs out."""
    if error.passed_limit == "time":
        return too_slow(settings.max_grammar_seconds)
    return f"it is nested too deeply, or {too_large(settings.max_grammar_bytes)}"


class Grammar:
    """A compiled grammar. Its process ends once no matcher and no cache of grammars refers to it."""

    def __init__(
        self, worker: Worker, first_bitmask: bytes, settings: Settings, retire: Callable[[], object]
    ) -> None:
        """`retire` takes the grammar out of the cache of recent grammars."""
        self.worker = worker
        self.first_bitmask = first_bitmask
        self._settings = settings
        self._retire = retire
        self._users = weakref.WeakSet[Matcher]()
        self.deadline: float | None = None  # until when a step waits for the open call; None without one
        self._ids = itertools.count()
        self._matchers = weakref.WeakValueDictionary[int, Matcher]()  # those that the worker knows
        self._patience = 0.0  # in seconds, for the latest call
        self._is_slow = False  # the last call took longer than that, so no step waits for the next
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
        if self._users or self.deadline is None:
            return
        is_stuck = time.monotonic() > self.deadline + _STUCK_SECONDS
        if is_stuck and not self.worker.has_news():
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
            matcher.lookahead = None
            self._matchers[matcher.id] = matcher
            if matcher.proposal or matcher.wants_forced:
                proposals[matcher.id] = matcher.proposal
        live = list(self._matchers)
        limit = self._settings.max_grammar_seconds
        self.worker.send(limit, "advance", new_tokens, live, limit, proposals)

        num_masks = len(outputs) + sum(map(len, proposals.values()))
        self._patience = _PATIENCE_SECONDS + _PATIENCE_PER_MASK * num_masks
        self.deadline = time.monotonic()
        if not self._is_slow:
            self.deadline += self._patience

    def read_bitmasks(self) -> None:
        """Receive the open call's results, and give each matcher its own. If the call failed, all fail."""
        try:
            results = self.worker.receive()
        except DespinaError as error:
            self._note_failure(error)
            results = dict.fromkeys(self._matchers, self._failure)
        self.deadline = None
        self._is_slow = self.worker.cpu_seconds > self._patience
        if self.is_bloated:
            self._retire()
        for matcher_id, result in results.items():
            matcher = self._matchers.get(matcher_id)
            if matcher is None:  # its request has ended
                continue
            if isinstance(result, Lookahead):
                matcher.lookahead = result
                matcher.result = result.bitmasks[0]
                matcher.is_slow = False
            else:
                matcher.lookahead = None
                matcher.result = result
                matcher.is_slow = matcher.wants_forced

    def _note_failure(self, error: DespinaError) -> None:
        if self._failure:  # the first cause is the true one
            return
        if isinstance(error, WorkerDied):
            self._failure = cause_of_death(error, self._settings)
        else:
            self._failure = str(error)


class Matcher:
    """One output's position in its grammar. It outlives a preemption."""

    def __init__(self, grammar: Grammar, id_: int, first_bitmask: bytes) -> None:
        self.grammar = grammar
        self.id = id_
        self.num_consumed = 0
        # The next token's bitmask, or the cause of a failure, or None while it is being computed.
        self.result: bytes | str | None = first_bitmask
        self.proposal: list[int] = []  # to look ahead over, when the next bitmask is computed
        self.wants_forced = False  # look ahead even without a proposal, for the tokens that are forced
        self.is_slow = False  # its last bitmask took too long to look ahead
        self.lookahead: Lookahead | None = None

    def result_after(self, output_ids: np.ndarray, depth: int = 0) -> bytes | str | None:
        """Return the result after `output_ids`, whose last `depth` are proposals, if it is known."""
        if self.num_consumed + depth != len(output_ids):
            return None
        if not depth:
            return self.result
        ahead = self.lookahead
        if ahead and ahead.token_ids[:depth] == output_ids[-depth:].tolist():
            return ahead.bitmasks[depth]
        return None

    def forced_after(self, num_tokens: int, last_id: int) -> list[int]:
        """Return what is known to be forced after an output of `num_tokens` that ends in `last_id`."""
        if not self.lookahead:
            return []
        forced = self.lookahead.forced
        depth = num_tokens - self.num_consumed
        if not 0 <= depth <= len(forced):
            return []
        if depth == 0:
            return forced[0]
        # If the last token was itself forced, the rest of its run still is.
        run = forced[depth - 1]
        if run[:1] == [last_id]:
            return run[1:]
        return []


def start_bitmasks(outputs: Mapping[Matcher, np.ndarray]) -> dict[Grammar, dict[Matcher, np.ndarray]]:
    """Start bringing each matcher up to its output, unless its grammar is busy.

    Return the matchers that are behind, with their outputs, by grammar.
    """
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
        num_missing = sum(map(len, missing.values()))
        if not has_other_work and num_missing == len(outputs):
            deadline = max(deadline, idle_deadline)
        grammars = {grammar.worker: grammar for grammar in missing}
        ready = wait_for_any(list(grammars), deadline - time.monotonic())
        if not ready:
            return
        for worker in ready:
            grammars[worker].read_bitmasks()
