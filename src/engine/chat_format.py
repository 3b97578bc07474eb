"""Wraps a question about media in the checkpoint's chat template."""

from pathlib import Path

from despina.engine.models.family import VisionFamily
from despina.engine.settings import is_path
from despina.engine.tokenizer import Tokenizer
from despina.errors import InvalidRequest, LoadError, describe

_SAMPLE_QUESTION = "Despina asks"
_SHORTEST_OPENING = 4  # characters; less would match by chance


class ChatFormat:
    def __init__(self, family: VisionFamily, tokenizer: Tokenizer, override: str | None) -> None:
        self._family, self._bos = family, tokenizer.bos
        if override and is_path(Path(override)):
            override = Path(override).read_text(encoding="utf-8-sig")
        self._template = (
            override or family.processor.chat_template or family.processor.tokenizer.chat_template
        )
        self._opening = ""  # what the template writes before the first image
        self.turn_tokens: set[str] = set()
        if self._template:
            try:
                sample = self.wrap(_SAMPLE_QUESTION, 1)
            except Exception as error:
                raise LoadError(f"the chat template cannot be applied: {describe(error)}") from error
            if family.marker not in sample:
                raise LoadError(
                    f"the chat template writes no {family.marker} for an image; set `chat_template`"
                )
            self._opening = sample.partition(family.marker)[0]
            self.turn_tokens = set(tokenizer.special_tokens_in(sample)) - {tokenizer.bos, family.marker}

    def wrap(self, question: str, num_images: int) -> str:
        if not self._template:
            raise InvalidRequest(
                f"this model has no chat template; put {self._family.marker} in the text for each image"
            )
        content = [*[{"type": "image"}] * num_images, {"type": "text", "text": question}]
        return self._family.processor.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=self._template, add_generation_prompt=True
        )

    def has_turns(self, text: str) -> bool:
        return any(token in text for token in self.turn_tokens)

    def insert_markers(self, text: str, num_images: int) -> str:
        """Into a prompt that has its turns already: where the first user turn opens."""
        opening = self._opening.rstrip()
        tails = (opening[start:] for start in range(len(opening) - _SHORTEST_OPENING + 1))
        if tail := next((tail for tail in tails if tail in text), None):
            at = text.index(tail) + len(tail)
            if text.startswith(spacing := self._opening[len(opening) :], at):
                at += len(spacing)
        else:
            at = len(self._bos) if text.startswith(self._bos) else 0
        return text[:at] + self._family.marker * num_images + text[at:]
