"""Tells a migrated request's prompt from its output so far.

When a worker is lost, the front end sends the request again with the output appended to its `token_ids`, and
says nothing of where the prompt ended. But penalties, seeds and budgets all depend on that. It does copy a
chunk's `worker_trace_link` into the next request's `migration_link`, so we put the length into that link.
"""

from collections.abc import Mapping
from typing import Any

from despina.dynamo.fields import section_of
from despina.errors import InvalidRequest

_SEPARATOR = "/prompt:"


def prompt_length_of(request: Mapping[str, Any]) -> int:
    """Return how many of the request's `token_ids` the client sent."""
    num_tokens = len(request["token_ids"])
    link = section_of(request, "migration_link")
    if not link:
        return num_tokens
    _, separator, length = link["span_id"].rpartition(_SEPARATOR)
    if not (separator and length.isdecimal() and 0 < int(length) <= num_tokens):
        raise InvalidRequest("`migration_link` is not from a Despina worker, so the prompt's end is unknown")
    return int(length)


def link_for(request: Mapping[str, Any], context: Any) -> dict[str, str]:
    """Return the `worker_trace_link` for the chunks that answer `request`."""
    span_id = f"{context.span_id or ''}{_SEPARATOR}{prompt_length_of(request)}"
    return {"trace_id": context.trace_id or "", "span_id": span_id}
