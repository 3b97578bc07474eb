"""A matcher for what one of llguidance's grammars cannot say alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from llguidance import LLMatcher

CHECKED = "checked"  # the name under which a grammar captures the text to check


@dataclass
class JointMatcher:
    """It allows the tokens that all of `matchers` allow, and no end in which `find_fault` finds one.

    Its methods are those of an LLMatcher that the worker uses.
    """

    matchers: list[LLMatcher]
    find_fault: Callable[[bytes], str] | None
    end_ids: list[int]
    fault: str = ""

    def deep_copy(self) -> "JointMatcher":
        return replace(self, matchers=[one.deep_copy() for one in self.matchers])

    def consume_tokens(self, token_ids: list[int]) -> None:
        for matcher in self.matchers:
            matcher.consume_tokens(token_ids)

    def compute_bitmask(self) -> bytes:
        bitmasks = [one.compute_bitmask() for one in self.matchers]
        allowed = reduce(and_, (int.from_bytes(one, "little") for one in bitmasks))
        if fault := self._fault_if_ended():
            allowed &= ~sum(1 << end_id for end_id in self.end_ids)
            self.fault = "" if allowed else fault  # a number may still go on
        return allowed.to_bytes(len(bitmasks[0]), "little")

    def _fault_if_ended(self) -> str:
        if not (self.find_fault and self.matchers[0].is_accepting()):
            return ""
        ended = self.matchers[0].deep_copy()
        if not ended.is_stopped():
            ended.consume_tokens(self.end_ids[:1])
        text = ended.get_capture(CHECKED)
        return self.find_fault(text) if text else ""

    def compute_ff_tokens(self) -> list[int]:
        return self.matchers[0].compute_ff_tokens()

    def is_error(self) -> bool:
        return bool(self.get_error())

    def get_error(self) -> str:
        return next((one.get_error() for one in self.matchers if one.is_error()), self.fault)
