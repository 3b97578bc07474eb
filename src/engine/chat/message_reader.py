"""Reads and checks the JSON of OpenAI-style chat messages."""

import re
from itertools import groupby
from typing import Any, get_args

import msgspec

from despina.engine.chat.messages import (
    Attachment,
    ChatMessage,
    EarlierCall,
    Part,
    Role,
    attachments_in,
    texts_of,
)
from despina.engine.config.settings import Modality, Settings
from despina.errors import InvalidRequest, describe_bad_json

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
_NOTHING = (b"", b"null", b"[]")  # as JSON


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


def read_messages(data: bytes, settings: Settings, context_length: int) -> list[ChatMessage]:
    """Read the `messages` input. What is too large is refused as early as can be."""
    _check_size(data, settings)
    try:
        sent = _decode(data)
    except UnicodeDecodeError as error:
        raise InvalidRequest("`messages` is not valid UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        cause = describe_bad_json(error, data).replace(" - at `$", " at `messages")
        raise InvalidRequest(f"`messages` must be a JSON list of chat messages: {cause}") from error
    count = _count_parts(sent)
    if count >= context_length:  # each makes a token or more, and a template takes long over so many
        raise InvalidRequest(f"`messages` has {count} parts, but the context holds {context_length} tokens")

    messages = []
    open_calls: list[EarlierCall] = []  # the calls of the last turn that have no result yet
    for index, message in enumerate(sent):
        messages.append(_read_message(message, f"messages[{index}]", open_calls))
    if not any(message.content for message in messages):
        raise InvalidRequest("the prompt is empty: `messages` holds no text and no media")
    return _with_media_after_results(messages)


def _check_size(data: bytes, settings: Settings) -> None:
    """Check the media count and text size of `data` before parsing, which can take many times its memory.

    Everything counts as text but the strings that hold media.
    """
    allowed_items = sum(map(settings.media_limit, get_args(Modality)))
    most_items = max(allowed_items, 1)  # a model that takes none says so later, in a clearer message
    position = 0
    room = settings.max_text_bytes
    num_items = 0
    while media_key := _MEDIA_VALUE.search(data, position, position + room):
        num_items += 1
        if num_items > most_items:
            raise InvalidRequest(
                f"`messages` has more than {most_items} media items, over `limit_mm_per_prompt`"
            )
        room -= media_key.end() - position
        position = data.find(b'"', media_key.end())
        if position < 0:
            position = len(data)
    if len(data) - position > room:
        raise InvalidRequest(
            f"`messages` has {len(data)} bytes, and media aside it is over the limit of "
            f"{settings.max_text_bytes} (`max_text_bytes`)"
        )


def _count_parts(messages: list[_SentMessage]) -> int:
    count = 0
    for message in messages:
        if message.content and isinstance(message.content, list):
            count += len(message.content)
        else:
            count += 1
        count += len(message.tool_calls or ())
    return count


def _read_message(message: _SentMessage, place: str, open_calls: list[EarlierCall]) -> ChatMessage:
    """Read one message, and bring `open_calls` up to date. Errors name it as `place`."""
    role = _ROLES.get(message.role)
    if role is None:
        raise InvalidRequest(
            f"`{place}`: the role `{message.role:.50}` is not supported; use one of {', '.join(_ROLES)}"
        )
    for key in ("function_call", "audio"):
        if bytes(getattr(message, key)) not in _NOTHING:
            raise InvalidRequest(f"`{place}`: `{key}` is not supported")
    calls = message.tool_calls or []
    if len(calls) > _MAX_CALLS:
        raise InvalidRequest(f"`{place}` has more `tool_calls` than the limit of {_MAX_CALLS}")
    if calls and role != "assistant":
        raise InvalidRequest(f"`{place}`: only an assistant message has `tool_calls`")
    reasoning = _read_reasoning(message) if role == "assistant" else ""
    if message.content is None and not (calls or reasoning):
        raise InvalidRequest(f"`{place}` has no `content`")

    content = _read_content(message, place)
    if role == "tool":
        answered = _take_answered_call(message, place, open_calls)
        return ChatMessage("tool", content, calls=(answered,))
    open_calls.clear()
    for index, call in enumerate(calls):
        open_calls.append(_read_call(call, f"{place}.tool_calls[{index}]"))
    return ChatMessage(role, content, tuple(open_calls), reasoning, name=message.name or "")


def _read_reasoning(message: _SentMessage) -> str:
    for reasoning in (message.reasoning, message.reasoning_content):
        if reasoning and isinstance(reasoning, str):
            return reasoning
    return ""


def _read_content(message: _SentMessage, place: str) -> str | list[Part]:
    if not isinstance(message.content, list):
        return message.content or ""
    parts = []
    for index, sent_part in enumerate(message.content):
        part = _read_part(sent_part, f"{place}.content[{index}]")
        if part:
            parts.append(part)
    return parts or ""


def _read_part(part: _Part, place: str) -> Part:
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
    if not isinstance(arguments, str):
        return EarlierCall(call.id, call.function.name, arguments)
    try:
        values = msgspec.json.decode(arguments, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"`{place}.function.arguments` must be a JSON object: {error}") from error
    return EarlierCall(call.id, call.function.name, values)


def _take_answered_call(result: _SentMessage, place: str, open_calls: list[EarlierCall]) -> EarlierCall:
    """Take the call that a tool's `result` answers out of `open_calls`. With no id, that is the first."""
    call_id = result.tool_call_id
    for index, call in enumerate(open_calls):
        if call_id is None or call_id == call.id:
            return open_calls.pop(index)
    raise InvalidRequest(
        f"`{place}`: its `tool_call_id` {call_id!r:.100} answers no open call of the turn before"
    )


def _with_media_after_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Move the media of tools' results to a user message after them, since few templates take any there."""
    turns: list[ChatMessage] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            turns += run
            continue
        results = list(run)
        for result in results:
            text = "\n".join(texts_of(result))
            turns.append(result._replace(content=text))
        media = attachments_in(results)
        if media:
            turns.append(ChatMessage("user", [*media]))
    return turns
