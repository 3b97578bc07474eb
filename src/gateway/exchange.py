"""What the gateway's parts tell each other about one HTTP request."""

import uuid
from dataclasses import dataclass, field

from despina.gateway.deltas import Usage


def new_request_id() -> str:
    """Make an id for a request whose client gave none."""
    return uuid.uuid4().hex


@dataclass
class Exchange:
    """One HTTP request and its reply. It holds nothing of their content."""

    request_id: str = field(default_factory=new_request_id)
    tenant: str = ""  # a digest of the API key, if the server has keys
    key_number: int | None = None  # that key's place among them, from 1
    trace_headers: dict[str, str] = field(default_factory=dict)  # `traceparent` and `tracestate`
    user_agent: str = ""
    model: str = ""  # as the client named it
    usage: Usage = field(default_factory=Usage)
    first_token_time: float | None = None  # by `time.monotonic`
    error_status: int | None = None  # of the error that ended it, which a stream's 200 does not show
