"""Applies a checkpoint's chat template, giving it each message in the form that it expects."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from despina.engine.chat.formats import MARKERS_TEXT
from despina.engine.chat.messages import Attachment, ChatMessage, Role, parts_of
from despina.engine.config.settings import is_path
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError, describe

_SAMPLES = ("Despina asks", "and asks again")
_TRIAL_ROLES: dict[Role, list[Role]] = {
    "user": ["user"],
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
}


def _as_list(parts: list[str | Attachment]) -> list[dict[str, str]]:
    # Early templates look for Pixtral's text under "content", and know Qwen's audio by its "audio_url".
    items = {"image": {"type": "image"}, "audio": {"type": "audio", "audio_url": ""}}
    items["video"] = {"type": "video"}
    return [
        {"type": "text", "text": part, "content": part} if isinstance(part, str) else items[part.modality]
        for part in parts
    ]


def _is_video(part: str | Attachment) -> bool:
    return isinstance(part, Attachment) and part.modality == "video"


class ChatTemplate:
    def __init__(
        self, family: Family, source: Any, tokenizer: Tokenizer, override: str | None, content_format: str
    ) -> None:
        """Use `override` (a path or text), else the checkpoint's. `source` is transformers' tokenizer."""
        self._source = source
        self._escape = tokenizer.escape
        self._content_format = content_format
        self._family = media = family if isinstance(family, MediaFamily) else None
        if override and is_path(Path(override)):
            override = Path(override).read_text(encoding="utf-8-sig")
        owners = [media.processor, source, media.processor.tokenizer] if media else [source]
        own = next((owner.chat_template for owner in owners if owner.chat_template), None)
        named = own if isinstance(own, dict) and not override else {}
        self.source_text: str | None = override or (named.get("default") if named else own)
        self._tool_template: str | None = named.get("tool_use")
        self._escape_markers = tokenizer.marker_escaper(
            f"{self.source_text} {self._tool_template} {MARKERS_TEXT}"
        )
        if override and not self._family and not self._forms["user"]:
            raise LoadError("`chat_template` is no file, and no template that writes a user's text")

    @property
    def takes_system(self) -> bool:
        return bool(self._forms["system"])

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether the template writes a system message that is not the first. Some drop it, or raise."""
        hello = {"role": "user", "content": "Hello"}
        later = {"role": "system", "content": " ".join(_SAMPLES)}
        return str not in self._forms["system"] or self._writes([hello | {"role": "system"}, later, hello])

    def render(self, messages: list[ChatMessage], **options: Any) -> str:
        """Render `messages` with special-token strings escaped, and one placeholder for each attachment.

        `options` are transformers' arguments, such as `tools`, and further variables for the template.
        """
        if not self.source_text:
            return self._render_without_template(messages)
        try:
            return self._apply([self._message(one) for one in messages], **self._escaped(options))
        except InvalidRequest:
            raise
        except Exception as error:  # such as its own "roles must alternate"
            raise InvalidRequest(f"the chat template refuses the messages: {describe(error):.300}") from error

    def without_markers(self, message: ChatMessage) -> ChatMessage:
        """Keep the markers of turns, thoughts, calls and results as text, if a user wrote `message`.

        An assistant's earlier turn has real ones, and a system message may teach them.
        """
        if message.role != "user" or message.has_real_markers:
            return message
        if isinstance(message.content, str):
            return message._replace(content=self._escape_markers(message.content))
        parts = [self._escape_markers(one) if isinstance(one, str) else one for one in message.content]
        return message._replace(content=parts)

    def _apply(self, messages: list[dict[str, Any]], **options: Any) -> str:
        uses_tools = options.get("tools") or any("tool_calls" in one for one in messages)
        template = (uses_tools and self._tool_template) or self.source_text
        options = {"add_generation_prompt": True} | options
        return self._source.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    def _escaped(self, value: Any) -> Any:
        """Escape every control token in the strings of `value`, which comes from JSON."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(one) for key, one in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self._escape(value, all_controls=True) if isinstance(value, str) else value

    def _message(self, message: ChatMessage) -> dict[str, Any]:
        if message.role == "tool":
            ((id_, name, _),) = message.calls
            return self._escaped(
                {"role": "tool", "content": message.content, "tool_call_id": id_, "name": name}
            )
        calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in message.calls
        ]
        extras = {"tool_calls": calls, "reasoning_content": message.reasoning, "thinking": message.reasoning}
        extras["name"] = message.name
        extras = self._escaped({key: value for key, value in extras.items() if value})
        return {"role": message.role, "content": self._content(self.without_markers(message))} | extras

    def _render_without_template(self, messages: list[ChatMessage]) -> str:
        """Render `messages` without roles: the placeholders, then each text on a line of its own."""
        if self._family is None or self._family.needs_template:
            hint = f", with {self._family.placeholder} for each item" if self._family else ""
            raise InvalidRequest(
                f"this model has no chat template; set `chat_template`, or send the prompt as text{hint}"
            )
        parts = [part for message in messages for part in parts_of(message)]
        texts = [part for part in parts if isinstance(part, str)]
        media = (
            self._family.placeholders_of(one.modality, 1) for one in parts if isinstance(one, Attachment)
        )
        return "".join(media) + self._escape("\n".join(texts))

    def _content(self, message: ChatMessage) -> str | list[dict[str, str]]:
        """Return `message`'s content as a string or a list: as set or as sent, if the template allows."""
        forms = self._forms[message.role]
        if not forms and message.role != "user":  # a template may silently drop such a message
            raise InvalidRequest(f"this model's chat template takes no `{message.role}` message")
        parts = [self._escape(part) if isinstance(part, str) else part for part in parts_of(message)]
        if (video := self._family and self._family.video) and not self._writes_video:
            parts = [video.placeholders(1) if _is_video(part) else part for part in parts]
        prefers_list = self._content_format == "openai"
        if self._content_format == "auto":
            prefers_list = not isinstance(message.content, str)
        if str not in forms or (list in forms and prefers_list):
            return _as_list(parts)
        text = []
        follows_text = False
        for part in parts:
            if isinstance(part, str):
                text.append("\n" * follows_text + part)
            elif self._family:
                text.append(self._family.placeholders_of(part.modality, 1))
            follows_text = isinstance(part, str)
        return "".join(text)

    @cached_property
    def _writes_video(self) -> bool:
        """Whether the template knows video. SmolVLM2's does not, and so gets the placeholder as text."""
        assert self._family and self._family.video
        message = {"role": "user", "content": _as_list([Attachment("video", b""), "Hello"])}
        with suppress(Exception):
            return self._family.video.placeholder in self._apply([message])
        return False

    @cached_property
    def _forms(self) -> dict[Role, list[type]]:
        """Find by trial which content types (`str`, `list`) the template renders for each role."""
        forms: dict[Role, list[type]] = {}
        for role, roles in _TRIAL_ROLES.items():
            filler = "Hello" if str in forms.get("user", ()) else _as_list(["Hello"])
            forms[role] = [
                type(content)
                for content in (" ".join(_SAMPLES), _as_list([*_SAMPLES]))
                if self._writes([{"role": r, "content": content if r == role else filler} for r in roles])
            ]
        return forms

    def _writes(self, messages: list[dict[str, Any]]) -> bool:
        try:
            text = self._apply(messages)
        except Exception:
            return False
        # A template that wants a string may print a list as Python or JSON does.
        is_dumped = any(quote + _SAMPLES[0] + quote in text for quote in "'\"")
        return all(sample in text for sample in _SAMPLES) and not is_dumped
