"""How the responses of a stream add up to the one response that the model gives without `stream`."""

import json
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any


def _json_lists(deltas: Sequence[bytes]) -> bytes:
    lists = [json.loads(delta) for delta in deltas if delta != b"null"]
    return json.dumps([item for items in lists for item in items]).encode() if lists else b"null"


_last = itemgetter(-1)
# For each output, what makes one element of it from that element in each response.
JOINS: dict[str, Callable[[Sequence[Any]], Any]] = {
    "text_output": b"".join,
    "finish_reason": _last,
    "cumulative_logprob": _last,
    "logprobs": _json_lists,
    "num_input_tokens": _last,
    "num_output_tokens": sum,
    "num_cached_tokens": _last,
    "segments": _json_lists,
    "audio_seconds": _last,
    "reasoning": b"".join,
    "tool_calls": _json_lists,
    "prompt_logprobs": _json_lists,
}
