"""A child request's tokens that are not yet delivered."""

from dataclasses import dataclass, field

from despina.engine.outputs.output import Output
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken


@dataclass
class RequestState:
    writer: OutputWriter
    prompt_ids: list[int]
    tokens: list[NewToken] = field(default_factory=list)

    def take_deltas(self, joins_tokens: bool, is_last_child: bool = True) -> list[Output]:
        """Turn the tokens into deltas, one for each or one for all, up to the choice's end."""
        tokens = self.tokens
        self.tokens = []
        deltas = list[Output]()
        for run in [tokens] if joins_tokens and tokens else ([token] for token in tokens):
            deltas.append(self.writer.add(run, self.prompt_ids, is_last_child))
            if deltas[-1].finish_reason:
                break
        return deltas


@dataclass
class IntervalState(RequestState):
    """For `stream_interval`. The first token goes at once, and later ones wait until `interval` are there."""

    interval: int = 1
    has_begun: bool = False

    def take_deltas(self, joins_tokens: bool, is_last_child: bool = True) -> list[Output]:
        if not self.tokens:
            return []
        if self.has_begun and len(self.tokens) < self.interval and not self.tokens[-1].finish_reason:
            return []
        self.has_begun = True
        return super().take_deltas(True, is_last_child)
