"""A child request's tokens that are not yet delivered."""

from dataclasses import dataclass, field

from despina.engine.outputs.output import Output
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken


@dataclass
class RequestState:
    """Collects a child request's tokens between two deliveries."""

    writer: OutputWriter
    prompt_ids: list[int]
    tokens: list[NewToken] = field(default_factory=list)

    def take_deltas(self, joins_tokens: bool, is_last_child: bool = True) -> list[Output]:
        """Turn the tokens into deltas, one for each or one for all, up to the choice's end."""
        tokens = self.tokens
        self.tokens = []
        if joins_tokens and tokens:
            return [self.writer.add(tokens, self.prompt_ids, is_last_child)]
        deltas = []
        for token in tokens:
            delta = self.writer.add([token], self.prompt_ids, is_last_child)
            deltas.append(delta)
            if delta.finish_reason:
                break
        return deltas


@dataclass
class IntervalState(RequestState):
    """Serves `stream_interval`. The first token goes at once, and later ones wait until they are enough."""

    interval: int = 1
    has_begun: bool = False

    def take_deltas(self, joins_tokens: bool, is_last_child: bool = True) -> list[Output]:
        if not self.tokens:
            return []
        is_due = len(self.tokens) >= self.interval or self.tokens[-1].finish_reason
        if self.has_begun and not is_due:
            return []
        self.has_begun = True
        return super().take_deltas(joins_tokens=True, is_last_child=is_last_child)
