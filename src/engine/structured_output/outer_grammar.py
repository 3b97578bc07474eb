"""How a feature, such as chat, has a grammar of its own written in the grammar workers.

Writing a grammar from a client's schema can take any amount of time and memory, so it must happen under a
worker's limits. A request therefore carries only a description of the grammar, as JSON. The frontend names
the class of these descriptions once, and the fork server imports it before it forks any worker.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from despina.engine.structured_output.lark import Rules
from despina.engine.structured_output.params import StructuredOutputs

# The name by which an outer grammar's rules refer to the grammar of its `answer`.
ANSWER = "answer"


class OuterGrammar(Protocol):
    """A description of a grammar that may hold a request's `structured_outputs` as one of its parts.

    It is an `array_like` msgspec struct. So its JSON is a list, which tells it from a `StructuredOutputs`.
    """

    @property
    def parameter(self) -> str:
        """The sampling parameter that an error in this grammar is blamed on."""

    @property
    def answer(self) -> StructuredOutputs | None:
        """The request's `structured_outputs`."""

    def write(self, rules: Rules) -> str:
        """Return the grammar in llguidance's Lark."""

    def loosened(self, compiles: Callable[["OuterGrammar"], bool]) -> "OuterGrammar":
        """Return this grammar without the parts that it may do without, where they fail `compiles`."""

    def parts(self) -> Mapping[str, "OuterGrammar"]:
        """Return a smaller grammar for each place in the request that could make this one fail."""
