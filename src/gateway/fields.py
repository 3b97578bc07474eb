"""A request's fields. They stay JSON until they are taken, so media and schemas reach Triton unparsed."""

import contextlib
import hashlib
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta
from starlette.datastructures import UploadFile
from starlette.requests import Request

from despina.errors import describe_bad_json
from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.exchange import Exchange
from despina.gateway.lacking import IGNORED, LACKING, LEAVE_OUT, Lacking

CHAT_OPTIONS = ("documents", "parallel_tool_calls", "reasoning_effort", "tool_choice", "tools")

_REQUIRED: Any = object()
_BAD_JSON = (msgspec.DecodeError, RecursionError, UnicodeError)
_MOST_SEARCHED_BYTES = 4 << 20  # for half a surrogate pair, to explain an error
_MOST_NEUTRAL_BYTES = 1024
_MOST_UNCHECKED_LIST_BYTES = 1 << 20
_STARTS_WITH_NUMBER = re.compile(rb"\[\s*[-\d]")
_USER_NAMES = ("user", "safety_identifier", "prompt_cache_key")
_NAMES = ("model", "lora_name", "cache_salt", *_USER_NAMES)
_SHARING = ("cache_salt", *_USER_NAMES, "priority", "skip_reading_prefix_cache")

_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
# It goes into a header and into the log.
_RequestId = Annotated[str, Meta(max_length=128, pattern=r"\A[A-Za-z0-9_.:/+=@|;,-]*\Z")]


class AnyList(msgspec.Struct, array_like=True, gc=False):
    """Decoding this skips a list's items."""


class _AnyObject(TypedDict):
    """Decoding this skips an object's keys."""


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _why_bad(error: Exception, data: memoryview) -> str:
    if len(data) > _MOST_SEARCHED_BYTES:
        data = data[:0]
    return describe_bad_json(error, data)[:500]  # it may quote a key or a value


def decode(data: msgspec.Raw, kind: Any, name: str, place: str = "") -> Any:
    """Decode the field `name`, or its part at `place`."""
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except _BAD_JSON as error:
        place = place or name
        cause = _why_bad(error, memoryview(data)).replace(" - at `$", f" at `{place}")
        raise ApiError(400, f"`{place}` is not valid: {cause}", name) from error


def _decode_token_ids(data: msgspec.Raw, limit: limits.Limit, name: str, place: str = "") -> list[int]:
    num_ids = bytes(data).count(b",") + 1
    limit.check(num_ids, name)
    return decode(data, list[_TokenId], name, place)


def decode_prompt(data: msgspec.Raw, name: str, place: str = "") -> str | list[int]:
    """Decode a text or token ids."""
    if _is_list(data):
        return _decode_token_ids(data, limits.TOKEN_IDS, name, place)
    return decode(data, str | list[int], name, place)


def _is_list(data: msgspec.Raw | bytes) -> bool:
    return memoryview(data)[:1] == b"["


def _is_one_of(data: msgspec.Raw, values: list[Any]) -> bool:
    """Compare JSON with `values`. A form has only strings, so one may stand for the JSON that it holds."""
    if len(data) > _MOST_NEUTRAL_BYTES:
        return False
    with contextlib.suppress(*_BAD_JSON):
        value = msgspec.json.decode(data)
        if value in values:
            return True
        return isinstance(value, str) and msgspec.json.decode(value.lower()) in values
    return False


def _salt_of(tenant: str, salt: str) -> str:
    """Fold both into one salt. No client's salt is passed on as it is, so none can be another tenant's."""
    return hashlib.sha256(msgspec.json.encode([tenant, salt])).hexdigest()


class Fields:
    """The fields of one request that no route has taken yet. Those that stay become sampling parameters."""

    def __init__(self, values: Mapping[str, msgspec.Raw], files: dict[str, bytes] | None = None) -> None:
        limits.FIELDS.check(len(values))
        self.files = files or {}
        metadata = values.get("metadata")  # which most routes ignore
        self.metadata = metadata if metadata and memoryview(metadata) != b"null" else None
        self._values = {
            name: value
            for name, value in values.items()
            if memoryview(value) != b"null" and name not in IGNORED
        }
        for name in _NAMES:
            limits.NAME_BYTES.check(len(self._values.get(name, b"")), name)
        self.model = ""  # Triton's name for it
        self.model_name = ""  # the client's

    def set_default(self, name: str, value: object) -> None:
        self._values.setdefault(name, _raw(value))

    def peek(self, name: str) -> msgspec.Raw | None:
        return self._values.get(name)

    def look(self, name: str, kind: Any, default: Any) -> Any:
        """Return a field's value, and leave it among the fields."""
        if name not in self._values:
            return default
        return decode(self._values[name], kind, name)

    def take(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if name in self._values:
            return decode(self._values.pop(name), kind, name)
        if default is _REQUIRED:
            raise ApiError(400, f"`{name}` is required", name)
        return default

    def drop(self, *names: str) -> None:
        for name in names:
            self._values.pop(name, None)

    def has_list(self, name: str) -> bool:
        return _is_list(self._values.get(name, b""))

    def is_empty_list(self, name: str) -> bool:
        return name in self._values and _is_one_of(self._values[name], [[]])

    def take_each(self, name: str, kind: Any, limit: limits.Limit) -> Iterator[Any]:
        """Take a list, whose items are counted first and then decoded only as far as the caller reads."""
        items = self.take_items(name, limit)
        return (decode(item, kind, name, f"{name}[{index}]") for index, item in enumerate(items))

    def take_items(self, name: str, limit: limits.Limit) -> list[msgspec.Raw]:
        """Take a list of texts, lists or objects, and leave each as JSON."""
        if len(self._values.get(name, b"")) > _MOST_UNCHECKED_LIST_BYTES:
            # A body may hold far more numbers than other items, and each would become an object below.
            self.look(name, list[str | AnyList | _AnyObject], [])
        items = self.take(name, list[msgspec.Raw], [])
        limit.check(len(items), name)
        return items

    def check_tool_bytes(self) -> None:
        """Call this before the tools are parsed whole, schemas and all."""
        for name in ("tools", "tool_choice"):
            limits.TOOL_BYTES.check(len(self._values.get(name, b"")), name)

    def take_token_ids(self, name: str, limit: limits.Limit) -> list[int]:
        return _decode_token_ids(self.take(name, msgspec.Raw), limit, name)

    async def take_prompts(self, name: str) -> AsyncIterator[str | list[int]]:
        """Take a text, token ids, or a list of either. Each is decoded only when the caller asks for it."""
        if not self.has_list(name) or _STARTS_WITH_NUMBER.match(memoryview(self._values[name])):
            yield decode_prompt(self.take(name, msgspec.Raw), name)
            return
        pacer = limits.Pacer()
        for index, item in enumerate(self.take_items(name, limits.PROMPTS)):
            yield decode_prompt(item, name, f"{name}[{index}]")
            await pacer.after(len(item) // 256)

    def take_sharing(self) -> dict[str, msgspec.Raw]:
        """Take the sampling parameters that say how this request shares the caches and the engine."""
        return {name: self._values.pop(name) for name in _SHARING if name in self._values}

    def refuse(self, name: str, neutral: list[Any], instead: str = LEAVE_OUT) -> None:
        """Take the field `name` if it has a `neutral` value, and else refuse it."""
        data = self._values.pop(name, None)
        if data is None or _is_one_of(data, neutral):
            return
        message = f"`{name}` is not supported"
        if neutral:
            spellings = [msgspec.json.encode(value).decode() for value in neutral]
            message += f", except as {' or '.join(spellings)}"
        raise ApiError(400, f"{message}; {instead}", name, "unsupported_parameter")

    def refuse_each(self, options: Mapping[str, Lacking], supported: Collection[str] = ()) -> None:
        for name in list(self._values):
            if name in options and name not in supported:
                self.refuse(name, options[name].neutral, options[name].instead)

    def refuse_unsupported(self, supported: Collection[str]) -> None:
        self.refuse_each(LACKING, supported)

    def refuse_the_rest(self) -> None:
        self.drop(*_SHARING)  # a route that has not taken them caches and queues nothing
        for name in self._values:
            raise ApiError(400, f"`{name:.100}` is not supported here", name[:100], "unsupported_parameter")

    def sampling_parameters(self, **translated: Any) -> bytes:
        """Encode the remaining fields and `translated` as JSON. The backend checks the keys and values."""
        stop = self.take("stop", str | list[str], None) or None
        # In a list, since the backend would read a string that looks like one as JSON.
        translated["stop"] = [stop] if isinstance(stop, str) else stop
        given = {name: value for name, value in translated.items() if value is not None}
        return msgspec.json.encode(self._values | given)


def _fields_of(
    request: Request, values: Mapping[str, msgspec.Raw], files: dict[str, bytes] | None = None
) -> Fields:
    """Read what every route has in common: the request's id, and whose it is."""
    fields = Fields(values, files)
    exchange: Exchange = request.state.exchange

    request_id = fields.take("request_id", _RequestId, "")
    if request_id and "x-request-id" not in request.headers:  # as in vLLM, the header wins
        exchange.request_id = request_id

    salt = fields.take("cache_salt", str, "")
    if salt or exchange.tenant:
        fields.set_default("cache_salt", _salt_of(exchange.tenant, salt))
    for name in _USER_NAMES:
        user = fields.take(name, str | int, None)  # some applications number their users
        if user is not None:
            fields.set_default(name, str(user))
    return fields


async def _counted_body(request: Request) -> bytearray:
    body = bytearray()
    counter = limits.BodyCounter()
    async for piece in request.stream():
        counter.add(piece)
        body += piece
    return body


async def read_json(request: Request) -> Fields:
    """Read the fields of a JSON body."""
    body = await _counted_body(request)
    try:
        values = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except _BAD_JSON as error:
        cause = _why_bad(error, memoryview(body))
        raise ApiError(400, f"the body must be a JSON object: {cause}") from error
    return _fields_of(request, values)


async def read_query(request: Request) -> Fields:
    """Read the fields of a query string."""
    return _fields_of(request, {name: _raw(value) for name, value in request.query_params.items()})


async def read_form(request: Request) -> Fields:
    """Read the fields of a multipart form, and its one file."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be multipart/form-data")
    values = {}
    files = {}
    try:
        async with request.form(max_files=1, max_fields=limits.FIELDS.most) as form:
            for name, value in form.items():
                if isinstance(value, UploadFile):
                    files[name] = await value.read()
                elif name.endswith("[]"):
                    texts = [text for text in form.getlist(name) if isinstance(text, str)]
                    values[name.removesuffix("[]")] = _raw(texts)
                else:
                    values[name] = _raw(value)
    except ValueError as error:
        raise ApiError(400, f"the body is not a valid form: {error}") from error
    return _fields_of(request, values, files)
