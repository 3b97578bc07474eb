"""OpenAI's and Anthropic's error shapes, and the HTTP status for each of Triton's error messages."""

import re
from typing import Any

from despina.errors import ContextOverflow, DespinaError, EngineUnavailable, InvalidRequest, Overloaded
from despina.wire_errors import PREFIX, split_kind

DEAD_STUB = "model_process_dead"
OVERFLOW = "context_length_exceeded"
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPICS_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_Status = tuple[int, str | None]  # the HTTP status and OpenAI's error code
_OUR_STATUSES: dict[type[DespinaError], _Status] = {
    ContextOverflow: (400, OVERFLOW),
    InvalidRequest: (400, None),
    Overloaded: (429, "overloaded"),
    EngineUnavailable: (503, None),
}
_TRITONS_STATUSES: dict[str, _Status] = {
    r"Server (not ready|exiting|is stopping)": (503, None),
    r"Stub process .*is not healthy|Failed to obtain the health mutex": (503, DEAD_STUB),
    r"Request for unknown model": (404, "model_not_found"),
    r"(\[request id: \S+ )?(unexpected inference (in|out)put|expected .*inputs)": (400, None),
}


def is_anthropics(path: str) -> bool:
    """Return whether `path` belongs to Anthropic's API."""
    return path == "/v1/messages" or path.startswith("/v1/messages/")


class ApiError(DespinaError):
    """An error that the client gets with this HTTP `status`. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self, path: str) -> dict[str, Any]:
        """Write the error as the API at `path` does."""
        if is_anthropics(path):
            kind = _ANTHROPICS_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def _tritons_status(message: str) -> _Status | None:
    for pattern, status in _TRITONS_STATUSES.items():
        if re.match(pattern, message):
            return status
    return None


def from_triton(message: str) -> ApiError:
    """Give an error from gRPC its status: by its kind if it is our model's, and else by its words."""
    message, kind = split_kind(message)
    status = _OUR_STATUSES.get(kind) if kind else _tritons_status(message)
    number, code = status or (500, None)
    return ApiError(number, message.removeprefix(PREFIX), code=code)
