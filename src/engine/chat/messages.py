"""Reads OpenAI-style chat messages."""

import re
from itertools import groupby
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from despina.engine.config.settings import Modality, Settings
from despina.errors import InvalidRequest, describe_bad_json

Role = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_MEDIA_VALUE = re.compile(rb'"(?:url|image_url|audio_url|video_url|data|file_data)"\s*:\s*"')
_PART_TYPES = ("text", "image_url", "input_audio", "audio_url", "video_url", "file", "refusal")
_MAX_CALLS = 128  # in one turn
_NOTHING = (b"", b"null", b"[]")


class Attachment(NamedTuple):
    modality: Modality
    payload: bytes | str  # a file's bytes, its base64, a data URL or a URL
    place: str = ""  # in the messages


class EarlierCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class ChatMessage(NamedTuple):
    role: Role
    content: str | list[str | Attachment]
    calls: tuple[EarlierCall, ...] = ()  # an assistant's, or the one that a tool's result answers
    reasoning: str = ""
    name: str = ""  # of its author
    has_real_markers: bool = False  # a user's turn that holds our instructions, and whose own text is escaped


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


class _Url(msgspec.Struct):
    url: str


class _File(msgspec.Struct):
    file_data: str | None = None


class _Audio(msgspec.Struct):
    data: str  # its `format` is not needed: the file says


class _Part(msgspec.Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Url | str | None = None
    audio_url: _Url | str | None = None
    video_url: _Url | str | None = None
    file: _File | None = None
    input_audio: _Audio | None = None


class _SentMessage(msgspec.Struct, gc=False):
    """A message as sent. Unknown keys are ignored, since clients send a response back with all its keys."""

    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    function_call: msgspec.Raw = msgspec.Raw()
    audio: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(list[_SentMessage]).decode


def _check_size(data: bytes, settings: Settings) -> None:
    """Check the media count and text size of `data` before parsing, which can take many times its memory."""
    most_items = sum(map(settings.media_limit, get_args(Modality)))
    at = 0
    room = settings.max_text_bytes
    num_items = 0
    while match := _MEDIA_VALUE.search(data, at, at + room):
        if (num_items := num_items + 1) > max(most_items, 1):
            raise InvalidRequest(
                f"`messages` has more than {num_items - 1} media items, over `limit_mm_per_prompt`"
            )
        room -= match.end() - at
        at = end if (end := data.find(b'"', match.end())) >= 0 else len(data)
    if len(data) - at > room:
        raise InvalidRequest(
            f"`messages` has {len(data)} bytes, and media aside it is over the limit of "
            f"{settings.max_text_bytes} (`max_text_bytes`)"
        )


def _read_part(part: _Part, place: str) -> str | Attachment:
    match part:
        case _Part(type="text", text=str(text)) | _Part(type="refusal", refusal=str(text)):
            return text
        case _Part(type="image_url", image_url=_Url(url=url) | str(url)):
            return Attachment("image", url, place)
        case _Part(type="input_audio", input_audio=_Audio(data=data)):
            return Attachment("audio", data, place)
        case _Part(type="audio_url", audio_url=_Url(url=url) | str(url)):
            return Attachment("audio", url, place)
        case _Part(type="video_url", video_url=_Url(url=url) | str(url)):
            return Attachment("video", url, place)
        case _Part(type="file", file=_File(file_data=str(data))):  # a document, whose pages are images
            return Attachment("image", data, place)
        case _Part(type="file", file=_File()):
            raise InvalidRequest(f"`{place}` needs `file.file_data`: no files are stored here")
        case _Part(type=kind) if kind in _PART_TYPES:
            raise InvalidRequest(f"`{place}` has the type `{part.type}`, but no key `{part.type}`")
    raise InvalidRequest(
        f"`{place}`: the type `{part.type:.50}` is not supported; use one of {', '.join(_PART_TYPES)}"
    )


def _read_call(call: _Call, place: str) -> EarlierCall:
    arguments = call.function.arguments or {}
    try:
        values = msgspec.json.decode(arguments, type=dict) if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"`{place}.function.arguments` must be a JSON object: {error}") from error
    return EarlierCall(call.id, call.function.name, values)


def _read_result(
    message: _SentMessage, content: str | list[str | Attachment], place: str, open_calls: list[EarlierCall]
) -> ChatMessage:
    """Read a tool's result, and take the call that it answers out of `open_calls`."""
    wanted = message.tool_call_id
    if (call := next((one for one in open_calls if wanted in (None, one.id)), None)) is None:
        raise InvalidRequest(
            f"`{place}`: its `tool_call_id` {wanted!r:.100} answers no open call of the turn before"
        )
    open_calls.remove(call)
    return ChatMessage("tool", content, (call,))


def _read_message(message: _SentMessage, place: str, open_calls: list[EarlierCall]) -> ChatMessage:
    if (role := _ROLES.get(message.role)) is None:
        raise InvalidRequest(
            f"`{place}`: the role `{message.role:.50}` is not supported; use one of {', '.join(_ROLES)}"
        )
    for key in ("function_call", "audio"):
        if bytes(getattr(message, key)) not in _NOTHING:
            raise InvalidRequest(f"`{place}`: `{key}` is not supported")
    if len(message.tool_calls or ()) > _MAX_CALLS:
        raise InvalidRequest(f"`{place}` has more `tool_calls` than the limit of {_MAX_CALLS}")
    if message.tool_calls and role != "assistant":
        raise InvalidRequest(f"`{place}`: only an assistant message has `tool_calls`")
    thoughts = (message.reasoning, message.reasoning_content) if role == "assistant" else ()
    reasoning = next((one for one in thoughts if one and isinstance(one, str)), "")
    if message.content is None and not (message.tool_calls or reasoning):
        raise InvalidRequest(f"`{place}` has no `content`")
    content: str | list[str | Attachment]
    if isinstance(message.content, list):
        parts = (_read_part(part, f"{place}.content[{index}]") for index, part in enumerate(message.content))
        content = [part for part in parts if part] or ""
    else:
        content = message.content or ""
    if role == "tool":
        return _read_result(message, content, place, open_calls)
    open_calls[:] = [
        _read_call(one, f"{place}.tool_calls[{at}]") for at, one in enumerate(message.tool_calls or ())
    ]
    return ChatMessage(role, content, tuple(open_calls), reasoning, message.name or "")


def read_messages(data: bytes, settings: Settings, context_length: int) -> list[ChatMessage]:
    _check_size(data, settings)
    try:
        sent = _decode(data)
    except UnicodeDecodeError as error:
        raise InvalidRequest("`messages` is not valid UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        cause = describe_bad_json(error, data).replace(" - at `$", " at `messages")
        raise InvalidRequest(f"`messages` must be a JSON list of chat messages: {cause}") from error
    count = sum(
        (len(m.content) or 1 if isinstance(m.content, list) else 1) + len(m.tool_calls or ()) for m in sent
    )
    if count >= context_length:  # each makes a token or more, and a template takes long over so many
        raise InvalidRequest(f"`messages` has {count} parts, but the context holds {context_length} tokens")
    open_calls: list[EarlierCall] = []
    messages = [
        _read_message(message, f"messages[{index}]", open_calls) for index, message in enumerate(sent)
    ]
    if not any(message.content for message in messages):
        raise InvalidRequest("the prompt is empty: `messages` holds no text and no media")
    return _with_media_after_results(messages)


def _with_media_after_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Move the media of tools' results to a user message after them, since few templates take any there."""
    turns = []
    for is_tool, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        if is_tool:
            turns += [one._replace(content="\n".join(texts_in([one]))) for one in group]
            turns += [ChatMessage("user", [*media])] if (media := attachments_in(group)) else []
        else:
            turns += group
    return turns


def parts_of(message: ChatMessage) -> list[str | Attachment]:
    return [message.content] if isinstance(message.content, str) else message.content


def texts_of(message: ChatMessage) -> list[str]:
    """Return the parts of a message's content that are text."""
    return [part for part in parts_of(message) if isinstance(part, str)]


def texts_in(messages: list[ChatMessage]) -> list[str]:
    texts = [part for message in messages for part in parts_of(message) if isinstance(part, str)]
    texts += [one.name for one in messages if one.name]
    return texts + [f"{one.reasoning}{one.calls or ''}" for one in messages if one.role == "assistant"]


def attachments_in(messages: list[ChatMessage]) -> list[Attachment]:
    return [part for message in messages for part in parts_of(message) if isinstance(part, Attachment)]
