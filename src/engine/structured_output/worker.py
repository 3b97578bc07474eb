"""Compiles and follows grammars with llguidance. It runs in a worker process, one for each grammar."""

import os
import resource
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from despina.engine.structured_output.characters import cased_letters
from despina.engine.structured_output.grammar_source import Grammars, write_grammars
from despina.engine.structured_output.joint_matcher import JointMatcher
from despina.engine.structured_output.lark import SpecialTokens
from despina.engine.structured_output.outer_grammar import OuterGrammar
from despina.engine.structured_output.params import StructuredOutputs
from despina.errors import InvalidRequest, describe, describe_bad_json

_SLOW_BITMASK_SECONDS = 0.02
_LOW_PRIORITY_SECONDS = 10 * _SLOW_BITMASK_SECONDS  # of a matcher's slow bitmasks, before its worker yields
_LOW_PRIORITY = 10  # as a nice value
_LEXER_FUEL = 1_000_000  # for one bitmask; the default runs out at an `enum` of some 20,000 strings
_MAX_RECURSION = 8000  # enough for a chain of about a thousand schemas

_Native = LLMatcher | JointMatcher


class Lookahead(NamedTuple):
    """A matcher's bitmask and forced tokens, now and after each of the proposed `token_ids`."""

    token_ids: list[int]
    bitmasks: list[bytes]
    forced: list[list[int]]


@dataclass
class _Matcher:
    native: _Native
    slow_seconds: float = 0.0  # the sum over its slow bitmasks


class GrammarService:
    """The object that a fork server builds once. Each worker calls `compile` on its copy, then `advance`."""

    def __init__(
        self,
        tokenizer_json: str,
        end_token_ids: Collection[int],
        max_bytes: int = 2 << 30,
        outer_type: type[OuterGrammar] | None = None,
    ) -> None:
        """`max_bytes` of memory are for one grammar and all its matchers."""
        self._max_bytes = max_bytes
        self._outer_type = outer_type
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, eos_token=sorted(end_token_ids) or None)
        except Exception as error:
            cause = describe(error)
            raise InvalidRequest(f"`structured_outputs` cannot work with this tokenizer: {cause}") from error
        self._specials = SpecialTokens(self._tokenizer, tokenizer_json, end_token_ids)
        self._matchers: dict[int, _Matcher] = {}
        # Read Unicode's tables before the fork. Otherwise each worker that meets a pattern would.
        cased_letters()

    def compile(self, source: bytes, is_slow: bool) -> bytes:
        """Compile `source`, the JSON of a StructuredOutputs or an OuterGrammar. Return its first bitmask."""
        _limit_growth(self._max_bytes)
        sys.setrecursionlimit(_MAX_RECURSION)
        if is_slow:
            _lower_priority()
        if source.startswith(b"["):
            assert self._outer_type is not None
            return self._start_outer(msgspec.json.decode(source, type=self._outer_type))
        wanted = msgspec.json.decode(source, type=StructuredOutputs)
        return self._start(wanted, "structured_outputs")

    def _start_outer(self, outer: OuterGrammar) -> bytes:
        with suppress(InvalidRequest):
            return self._start(outer, outer.parameter)
        outer = outer.loosened(self._compiles)
        try:
            return self._start(outer, outer.parameter)
        except InvalidRequest:
            # Compile each part alone, so that the error names the one that is at fault.
            if outer.answer:
                self._start(outer.answer, "structured_outputs")
            for place, part in outer.parts().items():
                self._start(part, place)
            raise

    def _compiles(self, outer: OuterGrammar) -> bool:
        try:
            self._start(outer, outer.parameter)
        except InvalidRequest:
            return False
        return True

    def _start(self, wanted: StructuredOutputs | OuterGrammar, place: str) -> bytes:
        """Make the matcher that all outputs start from. An error blames `place` in the request."""
        grammars = self._write(wanted, place)
        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        matchers = []
        for text in grammars.texts:
            matchers.append(LLMatcher(self._tokenizer, text, log_level=0, limits=limits))
        self._initial: _Native = matchers[0]
        if len(matchers) > 1 or grammars.find_fault:
            self._initial = JointMatcher(matchers, grammars.find_fault, self._tokenizer.eos_tokens)
        bitmask = self._initial.compute_bitmask()
        if self._initial.is_error():
            raise InvalidRequest(f"`{place}` is not valid: {self._initial.get_error():.500}")
        return bitmask

    def _write(self, wanted: StructuredOutputs | OuterGrammar, place: str) -> Grammars:
        try:
            return write_grammars(wanted, self._specials)
        except RecursionError as error:
            raise InvalidRequest(f"`{place}` cannot be compiled: it is nested too deeply") from error
        except MemoryError as error:
            raise InvalidRequest(f"`{place}` cannot be compiled: it {too_large(self._max_bytes)}") from error
        except Exception as error:  # llguidance's reader of EBNF raises all kinds
            sent_json: str | bytes = b""
            if isinstance(wanted, StructuredOutputs) and isinstance(wanted.json, str):
                sent_json = wanted.json
            cause = describe_bad_json(error, sent_json)
            raise InvalidRequest(f"`{place}` is not valid: {cause:.500}") from error

    def advance(
        self,
        new_tokens: dict[int, list[int]],
        live: list[int],
        max_seconds: float,
        proposals: dict[int, list[int]] | None = None,
    ) -> dict[int, bytes | str | Lookahead]:
        """Feed each matcher its `new_tokens`, and return its next bitmask, or the cause of its failure.

        A matcher that has `proposals`, even an empty list, gives a Lookahead in place of the bitmask.
        Matchers that are not `live` are dropped. A matcher fails once its slow bitmasks have together taken
        `max_seconds`.
        """
        known = self._matchers
        self._matchers = {}
        for matcher_id in live:
            if matcher_id in known:
                self._matchers[matcher_id] = known[matcher_id]
            else:
                self._matchers[matcher_id] = _Matcher(self._initial.deep_copy())

        results: dict[int, bytes | str | Lookahead] = {}
        for matcher_id, token_ids in new_tokens.items():
            matcher = self._matchers[matcher_id]
            start = time.process_time()
            matcher.native.consume_tokens(token_ids)
            bitmask = matcher.native.compute_bitmask()
            seconds = time.process_time() - start
            was_slow = seconds > _SLOW_BITMASK_SECONDS
            if was_slow:
                matcher.slow_seconds += seconds
            if matcher.slow_seconds > _LOW_PRIORITY_SECONDS:
                _lower_priority()

            if matcher.native.is_error():
                results[matcher_id] = matcher.native.get_error()
            elif matcher.slow_seconds > max_seconds:
                results[matcher_id] = too_slow(max_seconds)
            elif proposals and matcher_id in proposals and not was_slow:
                results[matcher_id] = _look_ahead(matcher.native, bitmask, proposals[matcher_id])
            else:
                results[matcher_id] = bitmask
        return results


def too_slow(max_seconds: float) -> str:
    """Return the cause of a failure for time."""
    return f"it took over the limit of {max_seconds:g} s (`max_grammar_seconds`)"


def too_large(max_bytes: int) -> str:
    """Return the cause of a failure for memory, without its subject."""
    return f"needs memory over the limit of {max_bytes} bytes (`max_grammar_bytes`)"


def _lower_priority() -> None:
    current = os.getpriority(os.PRIO_PROCESS, 0)
    os.setpriority(os.PRIO_PROCESS, 0, max(_LOW_PRIORITY, current))


def _limit_growth(max_bytes: int) -> None:
    """Let allocations fail once this process has grown by `max_bytes`. llguidance then aborts."""
    statistics = Path("/proc/self/statm").read_text()
    num_pages = int(statistics.split()[0])
    limit = num_pages * resource.getpagesize() + max_bytes
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))


def _is_allowed(token_id: int, bitmask: bytes) -> bool:
    byte, bit = divmod(token_id, 8)
    if byte >= len(bitmask):
        return False
    return bool(bitmask[byte] & (1 << bit))


def _look_ahead(matcher: _Native, bitmask: bytes, proposal: list[int]) -> Lookahead:
    """Follow `proposal`, and leave `matcher` as it was. A failure on the way only ends the lookahead."""
    ahead = Lookahead(token_ids=[], bitmasks=[bitmask], forced=[matcher.compute_ff_tokens()])
    for token_id in proposal:
        if not _is_allowed(token_id, bitmask):
            break
        if not ahead.token_ids:
            matcher = matcher.deep_copy()
        matcher.consume_tokens([token_id])
        bitmask = matcher.compute_bitmask()
        forced = matcher.compute_ff_tokens()
        if matcher.is_error():
            break
        ahead.token_ids.append(token_id)
        ahead.bitmasks.append(bitmask)
        ahead.forced.append(forced)
    return ahead
