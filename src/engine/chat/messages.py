"""The messages of a conversation, once they have been read."""

from typing import Any, Literal, NamedTuple

from despina.engine.config.settings import Modality

Role = Literal["system", "user", "assistant", "tool"]


class Attachment(NamedTuple):
    """A media item, not yet fetched or decoded."""

    modality: Modality
    payload: bytes | str  # a file's bytes, its base64, a data URL or a URL
    place: str = ""  # in the messages, for errors


Part = str | Attachment


class EarlierCall(NamedTuple):
    """A tool call in an earlier turn of the conversation."""

    id: str
    name: str
    arguments: dict[str, Any]


class ChatMessage(NamedTuple):
    """One turn of a conversation."""

    role: Role
    content: str | list[Part]
    calls: tuple[EarlierCall, ...] = ()  # an assistant's, or the one that a tool's result answers
    reasoning: str = ""
    name: str = ""  # of its author
    has_real_markers: bool = False  # a user's turn that holds our instructions, and whose own text is escaped


def parts_of(message: ChatMessage) -> list[Part]:
    """Return a message's content as a list, even if it is one string."""
    if isinstance(message.content, str):
        return [message.content]
    return message.content


def texts_of(message: ChatMessage) -> list[str]:
    """Return the parts of a message's content that are text."""
    return [part for part in parts_of(message) if isinstance(part, str)]


def texts_in(messages: list[ChatMessage]) -> list[str]:
    """Return about all the text that a template will write for `messages`, to estimate its length."""
    texts = []
    for message in messages:
        texts += texts_of(message)
    for message in messages:
        if message.name:
            texts.append(message.name)
    for message in messages:
        if message.role == "assistant":
            calls = str(message.calls) if message.calls else ""
            texts.append(message.reasoning + calls)
    return texts


def attachments_in(messages: list[ChatMessage]) -> list[Attachment]:
    """Return the media items of `messages`, in order."""
    attachments = []
    for message in messages:
        attachments += [part for part in parts_of(message) if isinstance(part, Attachment)]
    return attachments


def joined_contents(contents: list[str | list[Part]], separator: str = "\n\n") -> str | list[Part]:
    """Join the contents of several messages, with `separator` where two texts meet."""
    filled = [content for content in contents if content]
    if len(filled) == 1:
        return filled[0]
    runs: list[list[str] | Attachment] = []  # each list becomes one text
    for content in filled:
        for index, part in enumerate([content] if isinstance(content, str) else content):
            if isinstance(part, Attachment):
                runs.append(part)
            elif index == 0 and runs and isinstance(runs[-1], list):
                runs[-1].append(part)
            else:
                runs.append([part])
    parts = [separator.join(run) if isinstance(run, list) else run for run in runs]
    match parts:
        case []:
            return ""
        case [str(text)]:
            return text
    return parts


def joined_messages(messages: list[ChatMessage]) -> ChatMessage:
    """Return one message with all that is in `messages`, which have the same role."""
    if len(messages) == 1:
        return messages[0]
    return messages[0]._replace(
        content=joined_contents([message.content for message in messages]),
        calls=tuple(call for message in messages for call in message.calls),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
    )
