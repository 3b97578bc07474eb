"""Reads the inputs of a request for vectors or scores, and writes each as the backend takes it."""

import re
from typing import Any, NamedTuple, TypedDict

import msgspec

from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.fields import AnyList, Fields, decode, decode_prompt

# How a JSON list starts.
_TOKEN_IDS = re.compile(rb"\[\s*[-\d]")
_OBJECTS = re.compile(rb"\[\s*\{")
_PDF = re.compile(r"data:application/pdf|(data:[^,]{0,200},)?JVBERi")  # the last is `%PDF` in base64
_CHAT_OPTIONS = {"add_generation_prompt": bool, "chat_template_kwargs": dict[str, msgspec.Raw]}


class Entry(NamedTuple):
    """One input."""

    json: bytes  # an element of `input` in an `embedding_request`
    is_pdf: bool = False

    @property
    def is_token_ids(self) -> bool:
        return self.json.startswith(b"[")


class Entries(NamedTuple):
    """The inputs in one of the client's fields."""

    field: str
    items: list[Entry]
    is_list: bool  # if not, the field is the one input

    def place_of(self, index: int) -> str:
        return f"{self.field}[{index}]" if self.is_list else self.field


class _Url(msgspec.Struct):
    url: str


class _File(msgspec.Struct):
    file_data: str


class _TextPart(msgspec.Struct, tag="text"):
    text: str


class _ImagePart(msgspec.Struct, tag="image_url"):
    image_url: _Url | str


class _FilePart(msgspec.Struct, tag="file"):
    file: _File


class _Content(msgspec.Struct, forbid_unknown_fields=True):
    """An input that is an object. `content` is vLLM's and Cohere's form, and the others are Jina's."""

    content: list[_TextPart | _ImagePart | _FilePart] | str | None = None
    text: str | None = None
    image: str | None = None
    pdf: str | None = None


class _MaybeMessage(TypedDict, total=False):
    role: msgspec.Raw


CONTENT_KEYS = _Content.__struct_fields__


def text_entry(text: str) -> Entry:
    """Return the input that is only `text`."""
    return Entry(msgspec.json.encode(text))


def media_entry(text: str, files: list[str]) -> Entry:
    """Return the input of `text` with `files`, which are images or PDFs as base64 or URLs."""
    is_pdf = len(files) == 1 and _PDF.match(files[0]) is not None
    return Entry(msgspec.json.encode({"text": text, "images": files}), is_pdf)


def content_entry(data: msgspec.Raw, field: str, place: str) -> Entry:
    """Read a text, or an object with texts and files."""
    given = decode(data, str | _Content, field, place)
    if isinstance(given, str):
        return text_entry(given)
    if given == _Content():
        raise ApiError(400, f"`{place}` needs `text`, `content`, `image` or `pdf`", field)
    texts = [text for text in (given.text, given.content) if isinstance(text, str)]
    files = [file for file in (given.image, given.pdf) if file is not None]
    for part in given.content if isinstance(given.content, list) else ():
        match part:
            case _TextPart(text=text):
                texts.append(text)
            case (
                _ImagePart(image_url=_Url(url=file) | (str() as file)) | _FilePart(file=_File(file_data=file))
            ):
                files.append(file)
    text = "\n".join(texts)
    return media_entry(text, files) if files else text_entry(text)


def take_listed(fields: Fields, name: str) -> tuple[list[msgspec.Raw], bool]:
    """Take a field that has one value or a list of them. Return the values, and whether it was a list."""
    if not fields.has_list(name):
        return [fields.take(name, msgspec.Raw)], False
    values = fields.take_items(name, limits.PROMPTS)
    if not values:
        raise ApiError(400, f"an empty `{name}` gives the model nothing to read", name)
    return values, True


def take_contents(fields: Fields, name: str) -> Entries:
    """Take a text, an object with texts and files, or a list of either."""
    values, is_list = take_listed(fields, name)
    entries = Entries(name, [], is_list)
    for index, data in enumerate(values):
        entries.items.append(content_entry(data, name, entries.place_of(index)))
    return entries


async def take_inputs(fields: Fields) -> Entries:
    """Take `input` or `messages`. Either holds one input, or a list of inputs."""
    name = "input" if fields.peek("messages") is None else "messages"
    if name == "messages" and fields.peek("input") is not None:
        raise ApiError(400, "give only one of `input` and `messages`", "input")
    whole = fields.peek(name)
    if whole is not None and _is_one_input(whole, name):
        values, is_list = [fields.take(name, msgspec.Raw)], False
    else:
        values, is_list = take_listed(fields, name)

    num_conversations = sum(bool(_OBJECTS.match(memoryview(data))) for data in values)
    chat_options = _take_chat_options(fields, num_conversations)
    entries = Entries(name, [], is_list)
    pacer = limits.Pacer()
    for index, data in enumerate(values):
        entries.items.append(_read_input(data, chat_options, name, entries.place_of(index)))
        await pacer.after(1 + len(entries.items[-1].json) // 256)
    return entries


def _is_one_input(data: msgspec.Raw, name: str) -> bool:
    """Return whether `data` is a list of token ids or of messages."""
    if _TOKEN_IDS.match(memoryview(data)):
        return True
    if not _OBJECTS.match(memoryview(data)):
        return False
    first, *_ = decode(data, list[_MaybeMessage | str | AnyList], name)
    return name == "messages" or "role" in first


def _take_chat_options(fields: Fields, num_conversations: int) -> dict[str, Any]:
    fields.refuse("continue_final_message", [False], "send the token ids that /tokenize gives")
    if not num_conversations:
        fields.refuse("add_generation_prompt", [False], "it is for `messages`")
        fields.refuse("chat_template_kwargs", [{}], "it is for `messages`")
        return {}
    fields.refuse("add_special_tokens", [False], "the chat template writes them")
    num_bytes = len(fields.peek("chat_template_kwargs") or b"")  # of which each conversation gets a copy
    limits.TEMPLATE_OPTION_BYTES.check(num_bytes * num_conversations, "chat_template_kwargs")
    return {name: fields.take(name, kind) for name, kind in _CHAT_OPTIONS.items() if fields.peek(name)}


def _read_input(data: msgspec.Raw, chat_options: dict[str, Any], field: str, place: str) -> Entry:
    view = memoryview(data)
    if _OBJECTS.match(view):
        return Entry(msgspec.json.encode({"messages": data, **chat_options}))
    if field == "messages":
        raise ApiError(400, f"`{place}` must be a list of messages", field)
    if view[:1] == b"{":
        return content_entry(data, field, place)
    return Entry(msgspec.json.encode(decode_prompt(data, field, place)))
