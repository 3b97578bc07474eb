"""Applies a checkpoint's chat template, giving it each message in the form that it expects."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from despina.engine.chat.early_exits import with_early_exits
from despina.engine.chat.formats import MARKERS_TEXT
from despina.engine.chat.messages import Attachment, ChatMessage, EarlierCall, Part, Role, parts_of
from despina.engine.config.settings import is_path
from despina.engine.models.family_summary import PromptFamily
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
_TRIAL_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "A text"}}}
_TRIAL_TOOLS = [
    {"type": "function", "function": {"name": "note", "description": "Notes", "parameters": _TRIAL_SCHEMA}}
]

# What a template gets.
_Message = dict[str, Any]
_Content = str | list[dict[str, str]]
_Form = Literal["string", "parts", "one part"]  # of content


class ChatTemplate:
    """A model's chat template. What a template accepts is found by trial, since none declares it."""

    def __init__(
        self,
        family: PromptFamily,
        source: Any,
        tokenizer: Tokenizer,
        override: str | None,
        content_format: str,
    ) -> None:
        """Use `override`, a path or a text, or else the checkpoint's. `source` is transformers' tokenizer."""
        self._source = source
        self._escape = tokenizer.escape
        self._content_format = content_format
        self._media_family = family.media_family

        if override and is_path(Path(override)):
            override = Path(override).read_text(encoding="utf-8-sig")
        own = _checkpoint_template(source, family)
        self.source_text: str | None = override or own
        self._tool_template: str | None = None
        if isinstance(own, dict) and not override:  # several templates, by name
            self.source_text = own.get("default")
            self._tool_template = own.get("tool_use")

        all_markers = f"{self.source_text} {self._tool_template} {MARKERS_TEXT}"
        self._escape_markers = tokenizer.marker_escaper(all_markers)
        if override and not self._media_family and not self._content_forms["user"] and not self._is_for_pairs:
            raise LoadError("`chat_template` is no file, and no template that writes a user's text")

    def render(self, messages: list[ChatMessage], **options: Any) -> str:
        """Render `messages` with special-token strings escaped, and one placeholder for each attachment.

        `options` are transformers' arguments, such as `tools`, and further variables for the template.
        """
        if not self.source_text:
            return self._render_without_template(messages)
        try:
            as_strings = bool(options.get("tools")) and self._dumps_parts_beside_tools
            converted = [self._convert(message, as_strings) for message in messages]
            return self.apply(converted, **self._escaped(options))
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

    def apply(self, messages: list[_Message], **options: Any) -> str:
        """Render `messages` as they are, with any roles. The caller has escaped their texts."""
        template = self.source_text
        uses_tools = options.get("tools") or any("tool_calls" in message for message in messages)
        if uses_tools and self._tool_template:
            template = self._tool_template
        if template:
            template = with_early_exits(template)
        options = {"add_generation_prompt": True} | options
        return self._source.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    def user_content(self, content: str | list[Part], as_list: bool) -> _Content:
        """Escape what a user wrote, for a message that goes to `apply`."""
        message = self.without_markers(ChatMessage("user", content))
        parts = [self._template_part(part) for part in parts_of(message)]
        return _as_list(parts) if as_list else self._as_string(parts)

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

    def _convert(self, message: ChatMessage, as_string: bool) -> _Message:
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
        content = self._content(self.without_markers(message), as_string)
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

    def _content(self, message: ChatMessage, as_string: bool) -> _Content:
        """Return `message`'s content as a string or a list.

        If the template takes both, the settings choose, or else the form in which the message was sent.
        """
        forms = self._content_forms[message.role]
        # A template may silently drop such a message.
        if not forms and (message.role != "user" or self._is_for_pairs):
            raise InvalidRequest(f"this model's chat template takes no `{message.role}` message")
        parts = [self._template_part(part) for part in parts_of(message)]
        if "one part" in forms:
            return _as_list(_with_one_text(parts))
        if as_string:
            prefers_list = False
        elif self._content_format == "auto":
            prefers_list = not isinstance(message.content, str)
        else:
            prefers_list = self._content_format == "openai"
        if "string" not in forms or ("parts" in forms and prefers_list):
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
        return not self.source_text or bool(self._content_forms["system"])

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether the template writes a system message that is not the first. Some drop it, or raise."""
        if not self.source_text:
            return True
        for before in _BEFORE_LATER_SYSTEM:
            trial = [ChatMessage(role, _OTHER_TEXT) for role in before]
            trial += [ChatMessage("system", _SAMPLE_TEXT), ChatMessage("user", "Hello")]
            text = self._try(trial)
            if not text and before[-1] != "system":
                continue  # Mistral's refuses one only in some places, and a refusal is not silent
            if _SAMPLE_TEXT not in text or text.count(_OTHER_TEXT) < len(before):
                return False
        return True

    @cached_property
    def takes_system_alone(self) -> bool:
        """Whether the template writes a system message that nothing follows. Gemma 3's drops it."""
        return _SAMPLE_TEXT in self._try([ChatMessage("system", _SAMPLE_TEXT)])

    @cached_property
    def takes_call_first(self) -> bool:
        """Whether the assistant may speak first beside tools. Llama 3's takes any first turn for a user's."""
        calls = (EarlierCall("a1b2c3d4e", "note", {"text": _SAMPLE_TEXT}),)
        trial = [ChatMessage("assistant", "", calls), ChatMessage("tool", "Done", calls)]
        return _SAMPLE_TEXT in self._try([*trial, ChatMessage("user", "Hello")], tools=_TRIAL_TOOLS)

    @cached_property
    def _is_for_pairs(self) -> bool:
        """Whether it is a reranker's template, which writes a query and a document."""
        pair = list(zip(("query", "document"), _SAMPLES, strict=True))
        as_strings: list[_Message] = [{"role": role, "content": text} for role, text in pair]
        as_parts: list[_Message] = [{"role": role, "content": _as_list([text])} for role, text in pair]
        return self._writes_samples(as_strings) or self._writes_samples(as_parts)

    @cached_property
    def _dumps_parts_beside_tools(self) -> bool:
        """Whether the template takes a list of parts only without tools, as Llama 3.2 Vision's does."""
        trial = [{"role": "user", "content": _as_list([*_SAMPLES])}]
        return self._writes_samples(trial) and not self._writes_samples(trial, tools=_TRIAL_TOOLS)

    @cached_property
    def _writes_video(self) -> bool:
        """Whether the template knows video. SmolVLM2's does not, and so gets the placeholder as text."""
        assert self._media_family and self._media_family.video
        content = _as_list([Attachment("video", b""), "Hello"])
        with suppress(Exception):
            text = self.apply([{"role": "user", "content": content}])
            return self._media_family.video.placeholder in text
        return False

    @cached_property
    def _content_forms(self) -> dict[Role, list[_Form]]:
        """The forms of content that the template renders for each role."""
        samples: dict[_Form, _Content] = {
            "string": _SAMPLE_TEXT,
            "parts": _as_list([*_SAMPLES]),
            "one part": _as_list([_SAMPLE_TEXT]),
        }
        forms: dict[Role, list[_Form]] = {}
        for role, conversation in _TRIAL_ROLES.items():
            # The other turns are a user's, whose forms are found first.
            filler: _Content = _as_list(["Hello"])
            if "string" in forms.get("user", ()):
                filler = "Hello"
            forms[role] = []
            for form, sample in samples.items():
                if form == "one part" and forms[role]:  # it is for a template that reads only the first part
                    continue
                trial = []
                for speaker in conversation:
                    content = sample if speaker == role else filler
                    trial.append({"role": speaker, "content": content})
                if self._writes_samples(trial):
                    forms[role].append(form)
        return forms

    def _try(self, messages: list[ChatMessage], **options: Any) -> str:
        """Return the template's text for `messages`, or nothing if it refuses them."""
        with suppress(InvalidRequest):
            return self.render(messages, **options)
        return ""

    def _writes_samples(self, messages: list[_Message], **options: Any) -> bool:
        try:
            text = self.apply(messages, **options)
        except Exception:
            return False
        # A template that wants a string may print a list as Python or JSON does.
        is_dumped = any(f"{quote}text{quote}: {quote}{_SAMPLES[0]}" in text for quote in "'\"")
        return not is_dumped and all(sample in text for sample in _SAMPLES)


def _checkpoint_template(source: Any, family: PromptFamily) -> Any:
    """Return the checkpoint's template, a dict of its templates by name, or None."""
    owners = [source]
    if family.media_family:
        processor = family.media_family.processor
        owners = [processor, source, processor.tokenizer]
    for owner in owners:
        if owner.chat_template:
            return owner.chat_template
    return None


def _with_one_text(parts: list[Part]) -> list[Part]:
    """Join all the texts in the first one's place. Attachments stay parts, which a template may mark."""
    texts = [part for part in parts if isinstance(part, str)]
    joined: list[Part] = [part for part in parts if not isinstance(part, str)]
    if texts or not joined:
        place = parts.index(texts[0]) if texts else 0
        joined.insert(place, "\n".join(texts))
    return joined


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
