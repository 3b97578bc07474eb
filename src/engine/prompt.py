"""From a request's text and media to the tokens that the model reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.engine.chat_format import ChatFormat
from despina.engine.core.request import Prompt
from despina.engine.media import MediaProcessor
from despina.engine.models.family import Family, PlacedMedia, VisionFamily
from despina.engine.settings import Settings
from despina.engine.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_MAX_TEXT_LENGTH = 16 << 20


@dataclass(frozen=True)
class Question:
    """As it was sent. A media item is a file's bytes, its base64 or a data URL."""

    text: str
    images: Sequence[bytes | str] = ()
    audio: Sequence[bytes | str] = ()


@dataclass(frozen=True)
class BuiltPrompt:
    prompt: Prompt
    as_sent: bool  # we added no template and no marker


class PromptBuilder:
    """For a model that takes text alone."""

    def __init__(self, family: Family, settings: Settings) -> None:
        self.tokenizer = Tokenizer(family.load_tokenizer())
        self._tokenize = family.tokenize
        spec = family.decoder_spec()
        self._vocab_size = spec.vocab_size + spec.extra_embeddings
        self._media_limits = {"image": 0, "audio": 0}

    def build(self, question: Question, options: Mapping[str, Any], context_length: int) -> BuiltPrompt:
        for name, items in (("image", question.images), ("audio", question.audio)):
            if items and not self._media_limits[name]:
                raise InvalidRequest(f"this model takes no `{name}` input")
            if len(items) > (limit := self._media_limits[name]):
                raise InvalidRequest(
                    f"`{name}` has {len(items)} items, but `limit_mm_per_prompt` allows {limit}"
                )
        if not question.text and not question.images:
            raise InvalidRequest("the prompt is empty: send `text_input`, media or both")
        if len(question.text) > _MAX_TEXT_LENGTH:
            raise InvalidRequest(
                f"the text has {len(question.text)} characters, over the limit of {_MAX_TEXT_LENGTH}"
            )
        try:
            question.text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the text is not valid Unicode, at character {error.start}") from error
        built = self._build(question, options, context_length)
        token_ids = built.prompt.token_ids
        if not token_ids:
            raise InvalidRequest("the prompt is empty: its text makes no token")
        _check_length(len(token_ids), context_length)
        if (largest := max(token_ids)) >= self._vocab_size:
            raise InvalidRequest(
                f"the prompt holds token {largest}, outside the vocabulary of {self._vocab_size}"
            )
        return built

    def _build(self, question: Question, options: Mapping[str, Any], context_length: int) -> BuiltPrompt:
        return BuiltPrompt(Prompt(self._tokenize(question.text, self.tokenizer)), as_sent=True)


def _check_length(num_tokens: int, context_length: int, bound: str = "") -> None:
    if num_tokens >= context_length:
        raise InvalidRequest(
            f"the prompt has {bound}{num_tokens} tokens, but the context (`max_model_len`, or the KV pool "
            f"if that is smaller) holds {context_length}, and the answer needs at least one"
        )


class VisionPromptBuilder(PromptBuilder):
    def __init__(self, family: VisionFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        self._media_limits["image"] = settings.media_limit("image")
        self._media = MediaProcessor(family, settings)
        self._chat = ChatFormat(family, self.tokenizer, settings.chat_template)
        self._marker_id = self.tokenizer.token_id(family.marker)

    def _build(self, question: Question, options: Mapping[str, Any], context_length: int) -> BuiltPrompt:
        options = self._media.options(options)
        text, num_images = question.text, len(question.images)
        as_sent = not num_images or self._family.marker in text
        if num_images > (limit := self._family.max_images or num_images):
            raise InvalidRequest(f"`image` has {num_images} items, but this model takes {limit} in a prompt")
        if as_sent:
            if num_images:
                self._chat.warn_once_if_untemplated(text)
        elif self._chat.has_turns(text):
            text = self._chat.insert_markers(text, num_images)
        else:
            text = self._chat.wrap(self.tokenizer.escape(text), num_images)
        marked = self._tokenize(text, self.tokenizer)
        if (num_markers := marked.count(self._marker_id)) != num_images:
            raise InvalidRequest(
                f"the prompt holds {num_markers} {self._family.marker} markers, "
                f"but {num_images} images were sent"
            )
        return BuiltPrompt(self._expand(marked, question.images, options, context_length), as_sent)

    def _expand(
        self,
        marked: list[int],
        images: Sequence[bytes | str],
        options: Mapping[str, Any],
        context_length: int,
    ) -> Prompt:
        """Put each image's own tokens in the place of its marker."""
        token_ids: list[int] = []
        media: list[PlacedMedia] = []
        for token_id in marked:
            if token_id != self._marker_id:
                token_ids.append(token_id)
                continue
            _check_length(len(token_ids), context_length, "more than ")  # before more costly work
            try:
                key, processed = self._media.process(images[len(media)], options)
            except InvalidRequest as error:
                raise InvalidRequest(f"image {len(media)}: {error}") from error
            media.append(PlacedMedia(key, len(token_ids), processed))
            token_ids += processed.token_ids
        return self._family.assemble(token_ids, media)


def prompt_builder(family: Family, settings: Settings) -> PromptBuilder:
    return (
        VisionPromptBuilder(family, settings)
        if isinstance(family, VisionFamily)
        else PromptBuilder(family, settings)
    )
