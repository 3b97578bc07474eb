"""A matcher for constraints that a single grammar of llguidance cannot express."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from llguidance import LLMatcher

CHECKED = "checked"  # the name under which a grammar captures the text to check

# Returns what is wrong with a finished text, or an empty string.
FindFault = Callable[[bytes], str]


@dataclass
class JointMatcher:
    """Allows the tokens that all of `matchers` allow. The output cannot end while `find_fault` objects to it.

    It has those methods of an LLMatcher that the worker uses.
    """

    matchers: list[LLMatcher]
    find_fault: FindFault | None
    end_ids: list[int]
    fault: str = ""

    def deep_copy(self) -> "JointMatcher":
        copies = [matcher.deep_copy() for matcher in self.matchers]
        return replace(self, matchers=copies)

    def consume_tokens(self, token_ids: list[int]) -> None:
        for matcher in self.matchers:
            matcher.consume_tokens(token_ids)

    def compute_bitmask(self) -> bytes:
        bitmasks = [matcher.compute_bitmask() for matcher in self.matchers]
        allowed = int.from_bytes(bitmasks[0], "little")
        for bitmask in bitmasks[1:]:
            allowed &= int.from_bytes(bitmask, "little")
        fault = self._fault_if_ended()
        if fault:
            end_bits = sum(1 << end_id for end_id in self.end_ids)
            allowed &= ~end_bits
            # The fault is final only if the output cannot go on. A number, for one, may get more digits.
            self.fault = "" if allowed else fault
        return allowed.to_bytes(len(bitmasks[0]), "little")

    def _fault_if_ended(self) -> str:
        """Return what would be wrong with the output if it ended here."""
        first = self.matchers[0]
        if not self.find_fault or not first.is_accepting():
            return ""
        ended = first.deep_copy()
        if not ended.is_stopped():
            ended.consume_tokens(self.end_ids[:1])
        text = ended.get_capture(CHECKED)
        if not text:
            return ""
        return self.find_fault(text)

    def compute_ff_tokens(self) -> list[int]:
        return self.matchers[0].compute_ff_tokens()

    def is_error(self) -> bool:
        return bool(self.get_error())

    def get_error(self) -> str:
        for matcher in self.matchers:
            if matcher.is_error():
                return matcher.get_error()
        return self.fault
