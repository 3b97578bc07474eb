"""What a router's front end says of a prompt that it has rendered, and whose reply it will parse."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Relay(NamedTuple):
    """It comes with a prompt that is a text or token ids."""

    # What another engine had generated when it was lost. The request goes on as if it had done so itself,
    # so `max_tokens` and `min_tokens` count these too. They are not output again.
    earlier_output: Sequence[int] = ()
    routing_token_ids: Sequence[int] = ()  # the prompt as the router knows it, if it has media
    structural_tag: dict[str, Any] | None = None  # xgrammar's form of a reply with tool calls
    may_think: bool = False  # a free thought may come before what the grammar asks for
    thinking_token_budget: int | None = None

    @property
    def shapes_reply(self) -> bool:
        return bool(self.structural_tag) or self.may_think or self.thinking_token_budget is not None
