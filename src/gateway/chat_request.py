"""The one request that /v1/chat/completions, /v1/responses and /v1/messages are translated to."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from despina.gateway.calls import CallGroup
from despina.gateway.chat_events import Event, PartSplitter, events_of
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.models import query_one
from despina.gateway.toolbox import Toolbox


class ChatRequest(NamedTuple):
    """A conversation in the engine's terms, and what is needed to give the reply in the client's."""

    model: str  # Triton's name
    messages: bytes  # JSON
    parameters: bytes  # the sampling parameters, as JSON
    toolbox: Toolbox
    shows_reasoning: bool

    def new_splitter(self) -> PartSplitter:
        """Return what turns the deltas of one choice into events."""
        return PartSplitter(self.toolbox, self.shows_reasoning)

    def events(self, calls: CallGroup, streams: bool) -> AsyncIterator[Event]:
        """Call the model for one choice."""
        inputs = {"messages": self.messages, "sampling_parameters": self.parameters}
        deltas = calls.infer(self.model, [{**inputs, "stream": streams}])
        return events_of(deltas, self.new_splitter())

    async def count_tokens(self, calls: CallGroup) -> int:
        """Return the length of the prompt that the model would get."""
        question = {"messages": msgspec.Raw(self.messages), "parameters": msgspec.Raw(self.parameters)}
        answer = await query_one(calls, self.model, question)
        return answer["count"]


def take_include_reasoning(fields: Fields) -> bool:
    """Return whether the client is shown the thought. The gateway always gets it, to count its tokens."""
    shows_reasoning = fields.take("include_reasoning", bool, default=True)
    if not (shows_reasoning or fields.look("separate_reasoning", bool, default=True)):
        message = "to leave the reasoning out, `include_reasoning` needs `separate_reasoning` to be true"
        raise ApiError(400, message, "include_reasoning")
    return shows_reasoning
