"""The state of one choice: puts the tokens of its child requests in order."""

from collections.abc import Iterator
from typing import NamedTuple

from despina.engine.frontend.output import Output, OutputWriter
from despina.engine.scheduler.request import NewToken


class Child(NamedTuple):
    prompt_ids: list[int]
    tokens: list[NewToken]  # not yet delivered


class RequestState:
    def __init__(self, writer: OutputWriter) -> None:
        self.writer = writer
        self.children: dict[int, Child] = {}  # by request id, oldest first
        self.is_finished = False

    def take_deltas(self, has_all_children: bool, joins_tokens: bool) -> Iterator[Output]:
        """Turn the tokens that are next in order into deltas: one for each token, or for each child's run."""
        while self.children and not self.is_finished:
            request_id, child = next(iter(self.children.items()))
            count, is_last_child = len(child.tokens), len(self.children) == 1
            if count and child.tokens[-1].finish_reason and is_last_child and not has_all_children:
                count -= 1  # whether this token also ends the choice is not known yet
            if not count:
                return
            tokens = child.tokens[: count if joins_tokens else 1]
            del child.tokens[: len(tokens)]
            if tokens[-1].finish_reason:
                del self.children[request_id]
            delta = self.writer.add(tokens, child.prompt_ids, is_last_child)
            self.is_finished = delta.finish_reason is not None
            yield delta
