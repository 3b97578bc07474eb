"""Compiles and follows grammars with llguidance. It runs in a worker process, one for each grammar."""

import os
import resource
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from despina.engine.structured_output.characters import cased_letters
from despina.engine.structured_output.grammar_source import write_grammars
from despina.engine.structured_output.joint_matcher import JointMatcher
from despina.engine.structured_output.lark import SpecialTokens
from despina.engine.structured_output.params import ReplyGrammar, StructuredOutputs
from despina.errors import InvalidRequest, describe, describe_bad_json

_SLOW_BITMASK_SECONDS = 0.02
_LEXER_FUEL = 1_000_000  # for one bitmask; the default runs out at an `enum` of some 20,000 strings
_MAX_RECURSION = 8000  # enough for a chain of about a thousand schemas

_Native = LLMatcher | JointMatcher


def _lower_priority() -> None:
    os.setpriority(os.PRIO_PROCESS, 0, max(10, os.getpriority(os.PRIO_PROCESS, 0)))


def too_slow(max_seconds: float) -> str:
    return f"it took over the limit of {max_seconds:g} s (`max_grammar_seconds`)"


def too_large(max_bytes: int) -> str:
    return f"needs memory over the limit of {max_bytes} bytes (`max_grammar_bytes`)"


def _limit_growth(max_bytes: int) -> None:
    """Let allocations fail once this process has grown by `max_bytes`. llguidance then aborts."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    if hard == resource.RLIM_INFINITY or hard > size + max_bytes:
        resource.setrlimit(resource.RLIMIT_AS, (size + max_bytes, hard))


class Lookahead(NamedTuple):
    """A matcher's bitmask and forced tokens, now and after each of the proposed `token_ids`."""

    token_ids: list[int]
    bitmasks: list[bytes]
    forced: list[list[int]]


def _look_ahead(matcher: _Native, bitmask: bytes, proposal: list[int]) -> Lookahead:
    """Follow `proposal`, and leave `matcher` as it was. A failure on the way only ends the lookahead."""
    ahead = Lookahead([], [bitmask], [matcher.compute_ff_tokens()])
    for token_id in proposal:
        if not int.from_bytes(ahead.bitmasks[-1][token_id // 8 : token_id // 8 + 1]) >> token_id % 8 & 1:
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


@dataclass
class _Matcher:
    native: _Native
    slow_seconds: float = 0.0


class GrammarService:
    def __init__(self, tokenizer_json: str, end_token_ids: Collection[int], max_bytes: int = 2 << 30) -> None:
        """`max_bytes` of memory are for one grammar and all its matchers."""
        self._max_bytes = max_bytes
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, eos_token=sorted(end_token_ids) or None)
        except Exception as error:
            cause = describe(error)
            raise InvalidRequest(f"`structured_outputs` cannot work with this tokenizer: {cause}") from error
        self._specials = SpecialTokens(self._tokenizer, tokenizer_json, end_token_ids)
        self._matchers: dict[int, _Matcher] = {}
        cased_letters()  # reads Unicode's tables before the fork, or each worker with a pattern would

    def compile(self, wanted: bytes, is_slow: bool) -> bytes:
        """Compile `wanted`, the JSON of a StructuredOutputs or a ReplyGrammar. Return its first bitmask."""
        _limit_growth(self._max_bytes)
        sys.setrecursionlimit(_MAX_RECURSION)
        if is_slow:
            _lower_priority()
        options: StructuredOutputs | ReplyGrammar
        options = msgspec.json.decode(wanted, type=ReplyGrammar if wanted[:1] == b"[" else StructuredOutputs)
        try:
            return self._start(
                options, "structured_outputs" if isinstance(options, StructuredOutputs) else "tools"
            )
        except InvalidRequest:
            if isinstance(options, ReplyGrammar):  # find the part that is at fault
                if options.answer:
                    self._start(options.answer, "structured_outputs")
                for index, function in options.functions.items():
                    alone = msgspec.structs.replace(options, answer=None, functions={index: function})
                    self._start(alone, f"tools[{index}].function.parameters")
            raise

    def _start(self, options: StructuredOutputs | ReplyGrammar, name: str) -> bytes:
        try:
            grammars, find_fault = write_grammars(options, self._specials)
        except RecursionError as error:
            raise InvalidRequest(f"`{name}` cannot be compiled: it is nested too deeply") from error
        except MemoryError as error:
            raise InvalidRequest(f"`{name}` cannot be compiled: it {too_large(self._max_bytes)}") from error
        except Exception as error:  # its reader of EBNF raises all kinds
            cause = describe_bad_json(
                error, text if isinstance(text := getattr(options, "json", b""), str) else b""
            )
            raise InvalidRequest(f"`{name}` is not valid: {cause:.500}") from error
        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        matchers = [LLMatcher(self._tokenizer, one, log_level=0, limits=limits) for one in grammars]
        self._initial: _Native = matchers[0]
        if matchers[1:] or find_fault:
            self._initial = JointMatcher(matchers, find_fault, self._tokenizer.eos_tokens)
        bitmask = self._initial.compute_bitmask()
        if self._initial.is_error():
            raise InvalidRequest(f"`{name}` is not valid: {self._initial.get_error():.500}")
        return bitmask

    def advance(
        self,
        new_tokens: dict[int, list[int]],
        live: list[int],
        max_seconds: float,
        proposals: dict[int, list[int]] | None = None,
    ) -> dict[int, bytes | str | Lookahead]:
        """Feed each matcher its `new_tokens`, and return its next bitmask, or the cause of its failure.

        One that has `proposals`, even an empty list, gives a Lookahead in place of the bitmask.
        Matchers that are not `live` are dropped. One fails once its slow bitmasks add up to `max_seconds`.
        """
        results: dict[int, bytes | str | Lookahead] = {}
        self._matchers = {id_: self._matchers.get(id_) or _Matcher(self._initial.deep_copy()) for id_ in live}
        for id_, token_ids in new_tokens.items():
            matcher = self._matchers[id_]
            start = time.process_time()
            matcher.native.consume_tokens(token_ids)
            results[id_] = bitmask = matcher.native.compute_bitmask()
            if (seconds := time.process_time() - start) > _SLOW_BITMASK_SECONDS:
                matcher.slow_seconds += seconds
            if matcher.slow_seconds > 10 * _SLOW_BITMASK_SECONDS:
                _lower_priority()
            if matcher.native.is_error():
                results[id_] = matcher.native.get_error()
            elif matcher.slow_seconds > max_seconds:
                results[id_] = too_slow(max_seconds)
            elif proposals and id_ in proposals and seconds <= _SLOW_BITMASK_SECONDS:
                results[id_] = _look_ahead(matcher.native, bitmask, proposals[id_])
        return results
