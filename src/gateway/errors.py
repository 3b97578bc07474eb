"""OpenAI's error shape, and the status that belongs to each of Triton's messages."""

import re
from typing import Any

from despina.errors import DespinaError

_PREFIX = "Error generating stream: "
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# An error in a gRPC stream has no status, so the words must tell it. The first match counts.
_STATUSES = {
    rf"{_PREFIX}\d+ [^`]*\(`max_waiting_\w+`\); try again later": (429, "overloaded"),
    rf"{_PREFIX}([\w ]+ failed: )?\w*(Error|Exception): ": (500, None),
    rf"{_PREFIX}|LoRA ": (400, None),
    r"Model is unavailable|Server (not ready|exiting|is stopping)": (503, None),
    r"Request for unknown model": (404, "model_not_found"),
    r"(\[request id: \S+ )?(unexpected inference (in|out)put|expected .*inputs)": (400, None),
}


class ApiError(DespinaError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def from_triton(message: str) -> ApiError:
    status, code = next((kind for words, kind in _STATUSES.items() if re.match(words, message)), (500, None))
    return ApiError(status, message.removeprefix(_PREFIX), code=code)
