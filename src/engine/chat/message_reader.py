"""Reads and checks the JSON of OpenAI-style chat messages."""

import re
from typing import Any, get_args

import msgspec
from msgspec import UNSET, UnsetType

from despina.engine.chat.custom_tools import INPUT_KEY
from despina.engine.chat.earlier_arguments import read_arguments
from despina.engine.chat.messages import Attachment, ChatMessage, EarlierCall, Part, Role
from despina.engine.chat.pairing import MAX_CALLS, Result, paired
from despina.engine.config.settings import Modality, Settings
from despina.errors import ContextOverflow, InvalidRequest, describe_bad_json

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MEDIA_VALUE = re.compile(rb'"(?:url|image_url|audio_url|video_url|data|file_data)"\s*:\s*"')
# The key that holds the value of each type of part.
_PART_KEYS = {
    "text": "text",
    "image_url": "image_url",
    "input_audio": "input_audio",
    "audio_url": "audio_url",
    "video_url": "video_url",
    "file": "file",
    "refusal": "refusal",
    "thinking": "thinking",
    "input_text": "text",
    "output_text": "text",
    "input_image": "image_url",
}
_NOTHING = (b"", b"null", b"[]")  # as JSON


class _Function(msgspec.Struct):
    name: str
    arguments: Any = None


class _Custom(msgspec.Struct):
    name: str
    input: str | None = None


class _Call(msgspec.Struct):
    function: _Function | None = None
    custom: _Custom | None = None
    id: str | None = None


class _Text(msgspec.Struct):
    text: str = ""


class _Url(msgspec.Struct):
    url: str


class _File(msgspec.Struct):
    file_data: str | None = None


class _Audio(msgspec.Struct):
    data: str  # its `format` is not needed: the file says


class _Part(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | UnsetType | None = UNSET
    refusal: str | UnsetType | None = UNSET
    thinking: str | list[_Text] | None = None
    image_url: _Url | str | None = None
    audio_url: _Url | str | None = None
    video_url: _Url | str | None = None
    file: _File | None = None
    input_audio: _Audio | None = None


class _SentMessage(msgspec.Struct, gc=False):
    """A message as sent. Unknown keys are ignored, since clients send a response back with all its keys."""

    role: str
    content: str | list[_Part | str] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    function_call: _Function | tuple[()] | None = None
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
        raise ContextOverflow(
            f"the prompt is too long: `messages` has {count} parts, "
            f"but the context holds {context_length} tokens"
        )

    messages = paired([_read_message(message, f"messages[{index}]") for index, message in enumerate(sent)])
    if not any(message.content or message.calls or message.reasoning for message in messages):
        raise InvalidRequest("the prompt is empty: `messages` holds no text and no media")
    return messages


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


def _read_message(message: _SentMessage, place: str) -> ChatMessage | Result:
    """Read one message. Errors name it as `place`."""
    role = _ROLES.get(message.role)
    if role is None:
        raise InvalidRequest(
            f"`{place}`: the role `{message.role:.50}` is not supported; use one of {', '.join(_ROLES)}"
        )
    if bytes(message.audio) not in _NOTHING:
        raise InvalidRequest(f"`{place}`: `audio` is not supported")
    calls = _read_calls(message, place)
    if calls and role != "assistant":
        raise InvalidRequest(f"`{place}`: only an assistant message has `tool_calls`")

    content = _read_content(message, place)
    if role == "tool":
        return Result(message.tool_call_id, message.name, content, place)
    reasoning = _read_reasoning(message) if role == "assistant" else ""
    return ChatMessage(role, content, calls, reasoning, name=message.name or "")


def _read_reasoning(message: _SentMessage) -> str:
    for reasoning in (message.reasoning, message.reasoning_content):
        if reasoning and isinstance(reasoning, str):
            return reasoning
    parts = message.content if isinstance(message.content, list) else []
    thoughts = [_thought_in(part) for part in parts if isinstance(part, _Part) and part.type == "thinking"]
    return "\n\n".join(filter(None, thoughts))


def _thought_in(part: _Part) -> str:
    if isinstance(part.thinking, list):  # as Mistral's clients send it
        return "".join(piece.text for piece in part.thinking)
    return part.thinking or ""


def _read_content(message: _SentMessage, place: str) -> str | list[Part]:
    refusal = message.refusal if isinstance(message.refusal, str) else ""
    if not isinstance(message.content, list):
        return message.content or refusal
    parts = []
    for index, sent_part in enumerate(message.content):
        part = _read_part(sent_part, message.role, f"{place}.content[{index}]")
        if part:
            parts.append(part)
    return parts or refusal


def _read_part(part: _Part | str, role: str, place: str) -> Part:
    """Return a part of the content. It is an empty text if it adds nothing to that."""
    if isinstance(part, str):
        return part
    kind = part.type or _implied_type(part, place)
    match kind, part:
        case ("text" | "input_text" | "output_text", _Part(text=str() | None as text)):
            return text or ""
        case ("refusal", _Part(refusal=str() | None as text)):
            return text or ""
        case ("thinking", _):
            return "" if role == "assistant" else _thought_in(part)
        case ("redacted_thinking", _):  # only the server that wrote it can read it
            return ""
    return _read_media(part, kind, place)


def _read_media(part: _Part, kind: str, place: str) -> Attachment:
    match kind, part:
        case ("image_url" | "input_image", _Part(image_url=_Url(url=url) | str(url))):
            return Attachment("image", url, place)
        case ("input_audio", _Part(input_audio=_Audio(data=data))):
            return Attachment("audio", data, place)
        case ("audio_url", _Part(audio_url=_Url(url=url) | str(url))):
            return Attachment("audio", url, place)
        case ("video_url", _Part(video_url=_Url(url=url) | str(url))):
            return Attachment("video", url, place)
        case ("file", _Part(file=_File(file_data=str(data)))):  # a document, whose pages are images
            return Attachment("image", data, place)
        case ("file", _Part(file=_File())):
            raise InvalidRequest(f"`{place}` needs `file.file_data`: no files are stored here")
    if kind in _PART_KEYS:
        raise InvalidRequest(f"`{place}` has the type `{kind}`, but no key `{_PART_KEYS[kind]}`")
    raise InvalidRequest(
        f"`{place}`: the type `{kind:.50}` is not supported; use one of {', '.join(_PART_KEYS)}"
    )


def _implied_type(part: _Part, place: str) -> str:
    """Return the type of a part that states none, which vLLM takes from its key."""
    for kind, key in _PART_KEYS.items():
        if getattr(part, key):
            return kind
    raise InvalidRequest(f"`{place}` has no `type`")


def _read_calls(message: _SentMessage, place: str) -> tuple[EarlierCall, ...]:
    sent = message.tool_calls or []
    if not sent and isinstance(message.function_call, _Function):  # OpenAI's first form of a call
        sent = [_Call(function=message.function_call)]
    if len(sent) > MAX_CALLS:
        raise InvalidRequest(f"`{place}` has more `tool_calls` than the limit of {MAX_CALLS}")
    return tuple(_read_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(sent))


def _read_call(call: _Call, place: str) -> EarlierCall:
    call_id = call.id or ""
    if call.custom:
        return EarlierCall(call_id, call.custom.name, {INPUT_KEY: call.custom.input or ""})
    if call.function:
        return EarlierCall(call_id, call.function.name, read_arguments(call.function.arguments))
    raise InvalidRequest(f"`{place}` has neither `function` nor `custom`")
