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
    def __init__(self, family: MediaFamily, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._family = family
        self._bos = tokenizer.bos
        self._opening = ""  # what the template writes before the first item
        self._role_tokens: set[str] = set()
        self._has_warned = False
        self._template = template
        if template.source_text:
            message = ChatMessage("user", [Attachment(family.modality, b""), _SAMPLE_TEXT])
            try:
                sample = template.render([message])
            except InvalidRequest as error:
                raise LoadError(f"the chat template cannot be applied: {error.__cause__}") from error
            if family.placeholder not in sample:
                raise LoadError(
                    f"the chat template writes no {family.placeholder} for an item; set `chat_template`"
                )
            self._opening = family.user_prefix or sample.partition(family.placeholder)[0]
            self._role_tokens = set(tokenizer.special_tokens_in(sample)) - {tokenizer.bos, family.placeholder}
            if not self._role_tokens:  # a template of plain words, such as LLaVA's "ASSISTANT:"
                self._role_tokens = {sample.partition(_SAMPLE_TEXT)[2].strip()} - {""}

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
        opening = self._opening.rstrip()
        tails = (opening[start:] for start in range(len(opening) - _SHORTEST_OPENING + 1))
        if tail := next((tail for tail in tails if tail in text), None):
            at = text.index(tail) + len(tail)
            if text.startswith(spacing := self._opening[len(opening) :], at):
                at += len(spacing)
        else:
            at = len(self._bos) if text.startswith(self._bos) else 0
        return text[:at] + placeholders + text[at:]
