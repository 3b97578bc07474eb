"""A request's fields. They stay JSON until they are taken, so media and schemas reach Triton unparsed."""

from collections.abc import Collection
from typing import Any

import msgspec
from starlette.datastructures import UploadFile
from starlette.requests import Request

from despina.errors import describe_bad_json
from despina.gateway.errors import ApiError

MAX_INPUTS = 2048  # prompts or texts to embed, in one request

_IGNORED = (
    "client_metadata",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
)
CHAT_OPTIONS = ("parallel_tool_calls", "reasoning_effort", "tool_choice", "tools")
# OpenAI's options that all or some routes lack, each with the no-op values that are still accepted.
_UNSUPPORTED: dict[str, list[Any]] = {
    "audio": [],
    "best_of": [1],
    "chunking_strategy": ["auto"],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include": [],
    "keywords": [],
    "known_speaker_names": [],
    "known_speaker_references": [],
    "languages": [],
    "modalities": [["text"]],
    "moderation": [],
    "parallel_tool_calls": [True, False],
    "reasoning_effort": ["none"],
    "store": [False],
    "suffix": [""],
    "timestamp_granularities": [],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "verbosity": ["medium"],
    "web_search_options": [],
}
_REQUIRED: Any = object()
_BAD_JSON = (msgspec.DecodeError, RecursionError, UnicodeError)


class Fields:
    def __init__(self, values: dict[str, msgspec.Raw], files: dict[str, bytes] | None = None) -> None:
        self.files = files or {}
        self._values = {
            name: value
            for name, value in values.items()
            if memoryview(value) != b"null" and name not in _IGNORED
        }
        self.model = self.model_name = ""  # Triton's name for it, and the client's

    def refuse_unsupported(self, supported: Collection[str]) -> None:
        for name, neutral in _UNSUPPORTED.items():
            if name not in supported:
                self.refuse(name, neutral)

    def set_default(self, name: str, value: object) -> None:
        self._values.setdefault(name, msgspec.Raw(msgspec.json.encode(value)))

    def peek(self, name: str) -> msgspec.Raw | None:
        return self._values.get(name)

    def take(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if name not in self._values:
            if default is _REQUIRED:
                raise ApiError(400, f"`{name}` is required", name)
            return default
        data = self._values.pop(name)
        try:
            return msgspec.json.decode(data, type=kind, strict=False)
        except _BAD_JSON as error:
            cause = describe_bad_json(error, memoryview(data)).replace(" - at `$", f" at `{name}")
            raise ApiError(400, f"`{name}` is not valid: {cause}", name) from error

    def refuse(self, name: str, neutral: list[Any]) -> None:
        if name in self._values and self.take(name, Any) not in neutral:
            but = " or ".join(msgspec.json.encode(value).decode() for value in neutral)
            message = f"`{name}` is not supported" + (f", except as {but}" if but else "")
            raise ApiError(400, message, name, "unsupported_parameter")

    def refuse_the_rest(self) -> None:
        for name in self._values:
            raise ApiError(400, f"`{name:.100}` is not supported here", name[:100], "unsupported_parameter")

    def sampling_parameters(self, **translated: Any) -> bytes:
        """Encode the remaining fields and `translated` as JSON. The backend checks the keys and values."""
        stop = self.take("stop", str | list[str], None) or None
        # In a list, since the backend would read a string that looks like one as JSON.
        translated["stop"] = [stop] if isinstance(stop, str) else stop
        return msgspec.json.encode(self._values | {k: v for k, v in translated.items() if v is not None})


async def read_json(request: Request) -> Fields:
    body = await request.body()
    try:
        return Fields(msgspec.json.decode(body, type=dict[str, msgspec.Raw]))
    except _BAD_JSON as error:
        raise ApiError(400, f"the body must be a JSON object: {describe_bad_json(error, body)}") from error


async def read_query(request: Request) -> Fields:
    return Fields({name: msgspec.Raw(msgspec.json.encode(one)) for name, one in request.query_params.items()})


async def read_form(request: Request) -> Fields:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be multipart/form-data")
    values: dict[str, Any] = {}
    files = {}
    try:
        async with request.form(max_files=1) as form:
            for name, value in form.items():
                if isinstance(value, UploadFile):
                    files[name] = await value.read()
                else:
                    values[name.removesuffix("[]")] = form.getlist(name) if name.endswith("[]") else value
        return Fields({name: msgspec.Raw(msgspec.json.encode(one)) for name, one in values.items()}, files)
    except ValueError as error:
        raise ApiError(400, f"the body is not a valid form: {error}") from error
