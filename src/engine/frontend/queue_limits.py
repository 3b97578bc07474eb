"""vLLM's limits on the work that an engine holds: `max_num_queued_reqs` and `max_num_queued_tokens`."""

from collections.abc import Mapping
from typing import NamedTuple

from despina.engine.config.settings import Settings
from despina.engine.inputs.input_processor import ChildInput
from despina.engine.outputs.parent_request import ParentRequest
from despina.errors import Overloaded


class _Size(NamedTuple):
    num_choices: int
    num_prompt_tokens: int


class QueueLimits:
    """Decides on each request once its prompt is built. Only the output thread uses it."""

    def __init__(self, settings: Settings) -> None:
        self._max_requests = settings.max_num_queued_reqs
        self._max_tokens = settings.max_num_queued_tokens
        self._sizes: dict[int, _Size] = {}  # of the requests that were let in, by parent id

    def admit(
        self, parent_id: int, child_input: ChildInput, open_parents: Mapping[int, ParentRequest]
    ) -> Overloaded | None:
        """Count the request `parent_id`, or return its refusal. A recording's later windows always pass."""
        has_limits = self._max_requests is not None or self._max_tokens is not None
        if not has_limits or parent_id in self._sizes:
            return None
        for ended_id in self._sizes.keys() - open_parents.keys():
            del self._sizes[ended_id]
        requests = child_input.requests
        if requests[0].pooling:  # a list of inputs is one request, with the tokens of its first batch
            size = _Size(1, sum(len(request.prompt.token_ids) for request in requests))
        else:
            size = _Size(len(requests), len(requests[0].prompt.token_ids))

        num_open = sum(other.num_choices for other in self._sizes.values())
        if self._max_requests is not None and num_open + size.num_choices > self._max_requests:
            return Overloaded(
                f"{num_open} requests are open, and {size.num_choices} more would pass the limit of "
                f"{self._max_requests} (`max_num_queued_reqs`); try again later"
            )

        num_tokens = 0
        for other_id, other in self._sizes.items():
            if not open_parents[other_id].has_started:
                num_tokens += other.num_prompt_tokens
        if self._max_tokens is not None and num_tokens >= self._max_tokens:
            return Overloaded(
                f"{num_tokens} prompt tokens are waiting (`max_num_queued_tokens`); try again later"
            )
        self._sizes[parent_id] = size
        return None
