"""Structured output: llguidance's matchers, compiled off the engine core's thread."""

import os
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from despina.errors import InvalidRequest, describe

_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """One request's state in its grammar. It survives a preemption."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._num_consumed = matcher, 0

    def next_bits(self, output_ids: np.ndarray, num_bytes: int) -> np.ndarray:
        self._matcher.consume_tokens(output_ids[self._num_consumed :].tolist())
        self._num_consumed = len(output_ids)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidRequest(f"`structured_outputs` cannot be followed: {self._matcher.get_error():.500}")
        return np.frombuffer(bits[:num_bytes].ljust(num_bytes, b"\0"), np.uint8)


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, end_token_ids: Collection[int]) -> None:
        cpus = os.sched_getaffinity(0)  # read here, so that workers do not inherit the engine core's pinning
        self._workers = ThreadPoolExecutor(2, "despina-grammar", os.sched_setaffinity, (0, cpus))
        eos_ids = sorted(end_token_ids) or None
        # Built while the weights load, since it holds the GIL for up to a second.
        self._tokenizer = self._workers.submit(LLTokenizer, tokenizer_json, eos_token=eos_ids)

    def compile(self, grammar: str) -> Future[Matcher]:
        return self._workers.submit(self._compile, grammar)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _compile(self, grammar: str) -> Matcher:
        if error := self._tokenizer.exception():
            raise InvalidRequest(f"`structured_outputs` cannot work with this tokenizer: {describe(error)}")
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first mask builds much of the lexer
        if matcher.is_error():
            raise InvalidRequest(f"`structured_outputs` is not valid: {matcher.get_error():.500}")
        return Matcher(matcher)
