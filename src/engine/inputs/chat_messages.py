"""Reads OpenAI-style chat messages."""

import re
from typing import Literal, NamedTuple

import msgspec

from despina.engine.config.settings import Modality, Settings
from despina.errors import InvalidRequest, describe_bad_json

Role = Literal["system", "user", "assistant"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_MEDIA_VALUE = re.compile(rb'"(?:url|image_url|data)"\s*:\s*"')
_NOTHING = (b"", b"null", b"[]")


class Attachment(NamedTuple):
    modality: Modality
    payload: bytes | str  # a file's bytes, its base64, a data URL or a URL
    place: str = ""  # in the messages


class ChatMessage(NamedTuple):
    role: Role
    content: str | list[str | Attachment]


class _Image(msgspec.Struct):
    url: str


class _Audio(msgspec.Struct):
    data: str  # its `format` is not needed: the file says


class _Part(msgspec.Struct, gc=False):
    type: str
    text: str | None = None
    image_url: _Image | str | None = None
    input_audio: _Audio | None = None


class _SentMessage(msgspec.Struct, gc=False):
    """A message as sent. Unknown keys are ignored, since clients send a response back with all its keys."""

    role: str
    content: str | list[_Part] | None = None
    tool_calls: msgspec.Raw = msgspec.Raw()
    function_call: msgspec.Raw = msgspec.Raw()
    audio: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(list[_SentMessage]).decode


def _check_size(data: bytes, settings: Settings) -> None:
    """Check the media count and text size of `data` before parsing, which can take many times its memory."""
    most_items = settings.media_limit("image") + settings.media_limit("audio")
    at, room, num_items = 0, settings.max_text_bytes, 0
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
        case _Part(type="text", text=str(text)):
            return text
        case _Part(type="image_url", image_url=_Image(url=url) | str(url)):
            return Attachment("image", url, place)
        case _Part(type="input_audio", input_audio=_Audio(data=data)):
            return Attachment("audio", data, place)
        case _Part(type="text" | "image_url" | "input_audio"):
            raise InvalidRequest(f"`{place}` has the type `{part.type}`, but no key `{part.type}`")
    raise InvalidRequest(
        f"`{place}`: the type `{part.type:.50}` is not supported; use `text`, `image_url` or `input_audio`"
    )


def _read_message(message: _SentMessage, place: str) -> ChatMessage:
    if (role := _ROLES.get(message.role)) is None:
        raise InvalidRequest(
            f"`{place}`: the role `{message.role:.50}` is not supported; use one of {', '.join(_ROLES)}"
        )
    for key in ("tool_calls", "function_call", "audio"):
        if bytes(getattr(message, key)) not in _NOTHING:
            raise InvalidRequest(f"`{place}`: `{key}` is not supported")
    if message.content is None:
        raise InvalidRequest(f"`{place}` has no `content`")
    if isinstance(message.content, str):
        return ChatMessage(role, message.content)
    parts = (_read_part(part, f"{place}.content[{index}]") for index, part in enumerate(message.content))
    return ChatMessage(role, [part for part in parts if part] or "")


def read_messages(data: bytes, settings: Settings, context_length: int) -> list[ChatMessage]:
    _check_size(data, settings)
    try:
        sent = _decode(data)
    except UnicodeDecodeError as error:
        raise InvalidRequest("`messages` is not valid UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        cause = describe_bad_json(error, data).replace(" - at `$", " at `messages")
        raise InvalidRequest(f"`messages` must be a JSON list of chat messages: {cause}") from error
    count = sum(len(m.content) or 1 if isinstance(m.content, list) else 1 for m in sent)
    if count >= context_length:  # each makes a token or more, and a template takes long over so many
        raise InvalidRequest(f"`messages` has {count} parts, but the context holds {context_length} tokens")
    messages = [_read_message(message, f"messages[{index}]") for index, message in enumerate(sent)]
    if not any(message.content for message in messages):
        raise InvalidRequest("the prompt is empty: `messages` holds no text and no media")
    return messages


def parts_of(message: ChatMessage) -> list[str | Attachment]:
    return [message.content] if isinstance(message.content, str) else message.content


def texts_in(messages: list[ChatMessage]) -> list[str]:
    return [part for message in messages for part in parts_of(message) if isinstance(part, str)]


def attachments_in(messages: list[ChatMessage]) -> list[Attachment]:
    return [part for message in messages for part in parts_of(message) if isinstance(part, Attachment)]
