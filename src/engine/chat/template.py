"""Applies a checkpoint's chat template, giving it each message in the form that it expects."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from despina.engine.chat.formats import MARKERS_TEXT
from despina.engine.chat.messages import Attachment, ChatMessage, Part, Role, parts_of
from despina.engine.config.settings import is_path
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError, describe

# A template is tried on these texts, to see in which form of content it writes them.
_SAMPLES = ("Despina asks", "and asks again")
_SAMPLE_TEXT = " ".join(_SAMPLES)
_OTHER_TEXT = "Despina listens"
# The shortest valid conversation that has each role.
_TRIAL_ROLES: dict[Role, list[Role]] = {
    "user": ["user"],
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
}
_BEFORE_LATER_SYSTEM: list[list[Role]] = [["system"], ["user", "assistant"], ["system", "user", "assistant"]]

# What a template gets.
_Message = dict[str, Any]
_Content = str | list[dict[str, str]]


class ChatTemplate:
    """A model's chat template. What a template accepts is found by trial, since none declares it."""

    def __init__(
        self, family: Family, source: Any, tokenizer: Tokenizer, override: str | None, content_format: str
    ) -> None:
        """Use `override`, a path or a text, or else the checkpoint's. `source` is transformers' tokenizer."""
        self._source = source
        self._escape = tokenizer.escape
        self._content_format = content_format
        self._media_family = family if isinstance(family, MediaFamily) else None

        if override and is_path(Path(override)):
            override = Path(override).read_text(encoding="utf-8-sig")
        own = _checkpoint_template(source, self._media_family)
        self.source_text: str | None = override or own
        self._tool_template: str | None = None
        if isinstance(own, dict) and not override:  # several templates, by name
            self.source_text = own.get("default")
            self._tool_template = own.get("tool_use")

        all_markers = f"{self.source_text} {self._tool_template} {MARKERS_TEXT}"
        self._escape_markers = tokenizer.marker_escaper(all_markers)
        if override and not self._media_family and not self._content_types["user"]:
            raise LoadError("`chat_template` is no file, and no template that writes a user's text")

    def render(self, messages: list[ChatMessage], **options: Any) -> str:
        """Render `messages` with special-token strings escaped, and one placeholder for each attachment.

        `options` are transformers' arguments, such as `tools`, and further variables for the template.
        """
        if not self.source_text:
            return self._render_without_template(messages)
        try:
            converted = [self._convert(message) for message in messages]
            return self._apply(converted, **self._escaped(options))
        except InvalidRequest:
            raise
        except Exception as error:  # such as its own "roles must alternate"
            raise InvalidRequest(f"the chat template refuses the messages: {describe(error):.300}") from error

    def without_markers(self, message: ChatMessage) -> ChatMessage:
        """Escape the markers of turns, thoughts, calls and results in `message`, if a user wrote it.

        An assistant's earlier turn has real ones, and a system message may teach them.
        """
        if message.role != "user" or message.has_real_markers:
            return message
        if isinstance(message.content, str):
            return message._replace(content=self._escape_markers(message.content))
        parts: list[Part] = []
        for part in message.content:
            parts.append(self._escape_markers(part) if isinstance(part, str) else part)
        return message._replace(content=parts)

    def _apply(self, messages: list[_Message], **options: Any) -> str:
        template = self.source_text
        uses_tools = options.get("tools") or any("tool_calls" in message for message in messages)
        if uses_tools and self._tool_template:
            template = self._tool_template
        options = {"add_generation_prompt": True} | options
        return self._source.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    def _render_without_template(self, messages: list[ChatMessage]) -> str:
        """Render `messages` without roles: the placeholders, then each text on a line of its own."""
        family = self._media_family
        if family is None or family.needs_template:
            hint = f", with {family.placeholder} for each item" if family else ""
            raise InvalidRequest(
                f"this model has no chat template; set `chat_template`, or send the prompt as text{hint}"
            )
        placeholders = ""
        texts = []
        for message in messages:
            for part in parts_of(message):
                if isinstance(part, str):
                    texts.append(part)
                else:
                    placeholders += family.placeholders_of(part.modality, 1)
        return placeholders + self._escape("\n".join(texts))

    # Our messages, as the template wants them.

    def _convert(self, message: ChatMessage) -> _Message:
        if message.role == "tool":
            (call,) = message.calls
            result = {"role": "tool", "content": message.content, "tool_call_id": call.id, "name": call.name}
            return self._escaped(result)

        calls = []
        for call in message.calls:
            function = {"name": call.name, "arguments": call.arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
        extras: _Message = {}
        if calls:
            extras["tool_calls"] = calls
        if message.reasoning:  # templates know it under one of two names
            extras["reasoning_content"] = message.reasoning
            extras["thinking"] = message.reasoning
        if message.name:
            extras["name"] = message.name
        extras = self._escaped(extras)
        content = self._content(self.without_markers(message))
        return {"role": message.role, "content": content} | extras

    def _escaped(self, value: Any) -> Any:
        """Escape every control token in the strings of `value`, which comes from JSON."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        if isinstance(value, str):
            return self._escape(value, all_controls=True)
        return value

    def _content(self, message: ChatMessage) -> _Content:
        """Return `message`'s content as a string or a list.

        If the template takes both, the settings choose, or else the form in which the message was sent.
        """
        types = self._content_types[message.role]
        if not types and message.role != "user":  # a template may silently drop such a message
            raise InvalidRequest(f"this model's chat template takes no `{message.role}` message")
        parts = [self._template_part(part) for part in parts_of(message)]
        if self._content_format == "auto":
            prefers_list = not isinstance(message.content, str)
        else:
            prefers_list = self._content_format == "openai"
        if str not in types or (list in types and prefers_list):
            return _as_list(parts)
        return self._as_string(parts)

    def _template_part(self, part: Part) -> Part:
        if isinstance(part, str):
            return self._escape(part)
        video = self._media_family.video if self._media_family else None
        if video and part.modality == "video" and not self._writes_video:
            return video.placeholders(1)
        return part

    def _as_string(self, parts: list[Part]) -> str:
        """Join `parts`, with a placeholder for each attachment and a line break between two texts."""
        pieces = []
        follows_text = False
        for part in parts:
            if isinstance(part, str):
                if follows_text:
                    pieces.append("\n")
                pieces.append(part)
            elif self._media_family:
                pieces.append(self._media_family.placeholders_of(part.modality, 1))
            follows_text = isinstance(part, str)
        return "".join(pieces)

    # What the template accepts.

    @property
    def takes_system(self) -> bool:
        return not self.source_text or bool(self._content_types["system"])

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether the template writes a system message that is not the first. Some drop it, or raise."""
        if not self.source_text:
            return True
        for before in _BEFORE_LATER_SYSTEM:
            trial = [ChatMessage(role, _OTHER_TEXT) for role in before]
            trial += [ChatMessage("system", _SAMPLE_TEXT), ChatMessage("user", "Hello")]
            try:
                text = self.render(trial)
            except InvalidRequest:
                return False
            if _SAMPLE_TEXT not in text or text.count(_OTHER_TEXT) < len(before):
                return False
        return True

    @cached_property
    def _writes_video(self) -> bool:
        """Whether the template knows video. SmolVLM2's does not, and so gets the placeholder as text."""
        assert self._media_family and self._media_family.video
        content = _as_list([Attachment("video", b""), "Hello"])
        with suppress(Exception):
            text = self._apply([{"role": "user", "content": content}])
            return self._media_family.video.placeholder in text
        return False

    @cached_property
    def _content_types(self) -> dict[Role, list[type]]:
        """The types of content, `str` and `list`, that the template renders for each role."""
        types: dict[Role, list[type]] = {}
        for role, conversation in _TRIAL_ROLES.items():
            # The other turns are a user's, whose types are found first.
            filler: _Content = _as_list(["Hello"])
            if str in types.get("user", ()):
                filler = "Hello"
            types[role] = []
            for sample in (_SAMPLE_TEXT, _as_list([*_SAMPLES])):
                trial = []
                for speaker in conversation:
                    content = sample if speaker == role else filler
                    trial.append({"role": speaker, "content": content})
                if self._writes_samples(trial):
                    types[role].append(type(sample))
        return types

    def _writes_samples(self, messages: list[_Message]) -> bool:
        try:
            text = self._apply(messages)
        except Exception:
            return False
        # A template that wants a string may print a list as Python or JSON does.
        is_dumped = f"'{_SAMPLES[0]}'" in text or f'"{_SAMPLES[0]}"' in text
        return not is_dumped and all(sample in text for sample in _SAMPLES)


def _checkpoint_template(source: Any, family: MediaFamily | None) -> Any:
    """Return the checkpoint's template, a dict of its templates by name, or None."""
    owners = [source]
    if family:
        owners = [family.processor, source, family.processor.tokenizer]
    for owner in owners:
        if owner.chat_template:
            return owner.chat_template
    return None


def _as_list(parts: list[Part]) -> list[dict[str, str]]:
    # Early templates look for Pixtral's text under "content", and know Qwen's audio by its "audio_url".
    items = []
    for part in parts:
        if isinstance(part, str):
            items.append({"type": "text", "text": part, "content": part})
        elif part.modality == "audio":
            items.append({"type": "audio", "audio_url": ""})
        else:
            items.append({"type": part.modality})
    return items
