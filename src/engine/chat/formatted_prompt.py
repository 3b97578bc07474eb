"""Recognises a prompt that has the chat template applied already, and inserts its media placeholders."""

import logging

from despina.engine.chat.messages import Attachment, ChatMessage
from despina.engine.chat.template import ChatTemplate
from despina.engine.models.media_family import MediaFamily
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError

logger = logging.getLogger(__name__)

_SAMPLE_TEXT = "Despina asks"
_SHORTEST_OPENING = 4  # characters; less would match by chance


class ChatFormat:
    """What a templated prompt of one model looks like, learnt from a sample with one media item."""

    def __init__(self, family: MediaFamily, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._family = family
        self._bos = tokenizer.bos
        self._opening = ""  # what the template writes before the first item
        self._role_tokens: set[str] = set()  # a prompt with any of these counts as templated
        self._has_warned = False
        self._template = template
        if not template.source_text:
            return

        sample = self._render_sample()
        before_item, _, _ = sample.partition(family.placeholder)
        self._opening = family.user_prefix or before_item
        special_tokens = set(tokenizer.special_tokens_in(sample))
        self._role_tokens = special_tokens - {tokenizer.bos, family.placeholder}
        _, _, after_text = sample.partition(_SAMPLE_TEXT)
        if not self._role_tokens and after_text.strip():
            # The template has plain words, such as LLaVA's "ASSISTANT:".
            self._role_tokens = {after_text.strip()}

    def _render_sample(self) -> str:
        item = Attachment(self._family.modality, b"")
        try:
            sample = self._template.render([ChatMessage("user", [item, _SAMPLE_TEXT])])
        except InvalidRequest as error:
            raise LoadError(f"the chat template cannot be applied: {error.__cause__}") from error
        placeholder = self._family.placeholder
        if placeholder not in sample:
            raise LoadError(f"the chat template writes no {placeholder} for an item; set `chat_template`")
        return sample

    def two_items(self) -> str:
        """Return a prompt with two adjacent items, which shows what goes between them."""
        item = Attachment(self._family.modality, b"")
        if not self._template.source_text:
            return self._family.placeholders(2)
        return self._template.render([ChatMessage("user", [item, item, _SAMPLE_TEXT])])

    def is_templated(self, text: str) -> bool:
        return any(token in text for token in self._role_tokens)

    def warn_once_if_untemplated(self, text: str) -> None:
        if self._role_tokens and not self._has_warned and not self.is_templated(text):
            self._has_warned = True
            logger.warning(
                "A prompt has media but none of the chat template's turn tokens (%s), so it is taken as "
                "sent, and its output may not stop by itself. Leave out %s to have the template applied.",
                ", ".join(sorted(self._role_tokens)),
                self._family.placeholder,
            )

    def insert_placeholders(self, text: str, placeholders: str) -> str:
        """Insert `placeholders` into the templated `text`, at the start of its first user message."""
        position = self._first_message_start(text)
        return text[:position] + placeholders + text[position:]

    def _first_message_start(self, text: str) -> int:
        """Find the longest tail of the template's opening in `text`, whose system message may differ."""
        opening = self._opening.rstrip()
        spacing = self._opening[len(opening) :]
        for start in range(len(opening) - _SHORTEST_OPENING + 1):
            tail = opening[start:]
            if tail in text:
                position = text.index(tail) + len(tail)
                if text.startswith(spacing, position):
                    position += len(spacing)
                return position
        if text.startswith(self._bos):
            return len(self._bos)
        return 0
