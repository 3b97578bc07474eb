"""Turns the messages of Anthropic's API, which are made of blocks, into chat messages."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from despina.gateway.errors import ApiError
from despina.gateway.fields import decode

_Json = dict[str, Any]
# Claude Code starts its system text with such a line. It differs in each request, so nothing after it
# would come from the prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


class Block(msgspec.Struct, gc=False):
    """A block of any type. What differs between the types is left as JSON."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: msgspec.Raw = msgspec.Raw(b"{}")
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    citations: msgspec.Raw = msgspec.Raw(b"null")
    source: msgspec.Raw = msgspec.Raw(b"null")
    content: msgspec.Raw = msgspec.Raw(b"null")


Content = str | list[Block] | None


class Message(msgspec.Struct, gc=False):
    """One turn, as the client sent it."""

    role: Literal["user", "assistant", "system"]
    content: Content = None


class _Source(msgspec.Struct):
    type: str
    data: str = ""
    url: str = ""
    content: Content = None


class _Citations(msgspec.Struct):
    enabled: bool | None = None


def _text(text: str) -> _Json:
    return {"type": "text", "text": text}


def _unsupported(block: Block, place: str) -> ApiError:
    message = f"`{place}`: a block of the type `{block.type:.50}` is not supported here"
    if block.type == "text":
        message = f"`{place}` has the type `text`, but no key `text`"
    return ApiError(400, message, "messages")


def _file(source: _Source, place: str) -> str:
    if source.type not in ("base64", "url"):
        message = f"`{place}`: the type `{source.type:.50}` is not supported; no files are stored here"
        raise ApiError(400, message, "messages")
    return source.data or source.url


def _refuse_citations(block: Block, place: str) -> None:
    citations = decode(block.citations, _Citations | None, "messages", f"{place}.citations")
    if citations and citations.enabled:
        message = f"`{place}.citations` is not supported; ask for quotations in the prompt"
        raise ApiError(400, message, "messages", "unsupported_parameter")


def _document(block: Block, place: str) -> Iterator[_Json]:
    source = decode(block.source, _Source, "messages", place)
    yield from (_text(text) for text in (block.title, block.context) if text)
    if source.type == "text":
        yield _text(source.data)
    elif source.type == "content":
        yield from _parts(source.content, f"{place}.content", is_nested=True)
    else:
        yield {"type": "file", "file": {"file_data": _file(source, place)}}


def _parts_of(block: Block, place: str, is_nested: bool = False) -> Iterator[_Json]:
    """Yield the content parts for a block. One that `is_nested` in a document or a search holds no other."""
    if block.type == "text" and block.text is not None:
        yield _text(block.text)
    elif block.type == "image":
        source = decode(block.source, _Source, "messages", f"{place}.source")
        yield {"type": "image_url", "image_url": _file(source, f"{place}.source")}
    elif block.type == "tool_reference":
        yield _text(block.tool_name)
    elif block.type == "document" and not is_nested:
        _refuse_citations(block, place)
        yield from _document(block, f"{place}.source")
    elif block.type == "search_result" and not is_nested:
        _refuse_citations(block, place)
        origin = decode(block.source, str, "messages", f"{place}.source")
        yield _text(f"{block.title or ''} ({origin})")
        yield from _parts(_inner(block, place), f"{place}.content", is_nested=True)
    else:
        raise _unsupported(block, place)


def _inner(block: Block, place: str) -> Content:
    return decode(block.content, Content, "messages", f"{place}.content")


def _parts(content: Content, place: str, is_nested: bool = False) -> list[_Json]:
    if not isinstance(content, list):
        return [_text(content or "")]
    parts: list[_Json] = []
    for index, block in enumerate(content):
        parts += _parts_of(block, f"{place}[{index}]", is_nested)
    return parts


def _plain(parts: list[_Json]) -> str | list[_Json]:
    """Return a lone text as a string, so that both ways to write it make the same prompt."""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return parts[0]["text"]
    return parts


def _result(block: Block, place: str) -> _Json:
    parts = _parts(_inner(block, place), f"{place}.content")
    if block.is_error:  # no chat template has a place for this flag
        parts.insert(0, _text("Error:"))
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": _plain(parts)}


def _user_turn(role: str, blocks: list[Block], place: str) -> list[_Json]:
    """Return a message for each tool's result, and then one for all else."""
    messages = []
    parts: list[_Json] = []
    for index, block in enumerate(blocks):
        if block.type == "tool_result":
            messages.append(_result(block, f"{place}[{index}]"))
        else:
            parts += _parts_of(block, f"{place}[{index}]")
    if parts or not messages:
        messages.append({"role": role, "content": _plain(parts)})
    return messages


def _is_opaque(block: Block) -> bool:
    """Return whether only Anthropic's servers can read `block`, or have run the tool that it records."""
    return block.type == "redacted_thinking" or block.type.endswith(("_tool_use", "_tool_result"))


def _assistant_turn(blocks: list[Block], place: str) -> _Json:
    texts = []
    thoughts = []
    calls = []
    for index, block in enumerate(blocks):
        if block.type == "text" and block.text is not None:
            texts.append(block.text)
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            arguments = bytes(block.input).decode(errors="replace")
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": arguments}})
        elif not _is_opaque(block):
            raise _unsupported(block, f"{place}[{index}]")
    return {
        "role": "assistant",
        "content": "".join(texts),
        "reasoning": "".join(thoughts),
        "tool_calls": calls,
    }


def chat_messages(message: Message, place: str) -> list[_Json]:
    """Return the chat messages that stand for one of Anthropic's."""
    if not isinstance(message.content, list):
        return [{"role": message.role, "content": message.content}]
    if message.role == "assistant":
        return [_assistant_turn(message.content, f"{place}.content")]
    return _user_turn(message.role, message.content, f"{place}.content")


def _without_billing_note(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_NOTE) else text


def system_messages(system: Content) -> list[_Json]:
    """Return the system message for the field `system`, if it has any text."""
    parts = []
    for part in _parts(system, "system"):
        if part["type"] != "text":
            parts.append(part)
        elif text := _without_billing_note(part["text"]):
            parts.append(_text(text))
    return [{"role": "system", "content": _plain(parts)}] if parts else []
