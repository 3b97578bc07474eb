"""From a request's text to the tokens that the model reads, and the checks that every prompt passes."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from despina.engine.core.request import Prompt, TokenFilter
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.sampling_params import SamplingParams
from despina.engine.settings import Modality, Settings
from despina.engine.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_MAX_TEXT_LENGTH = 16 << 20


@dataclass(frozen=True)
class Question:
    """As it was sent. A media item is a file's bytes, its base64 or a data URL."""

    text: str
    images: Sequence[bytes | str] = ()
    audio: Sequence[bytes | str] = ()

    @property
    def media(self) -> dict[Modality, Sequence[bytes | str]]:
        return {"image": self.images, "audio": self.audio}


@dataclass(frozen=True)
class Part:
    """One request to the step loop. Most answers are one part; a transcription has one for each window."""

    prompt: Prompt
    as_sent: bool = False  # we added no template and no marker
    filters: tuple[TokenFilter | None, TokenFilter | None] = (None, None)  # for the first token, and the rest
    is_probe: bool = False  # its one token is not part of the answer, and is sent back into the generator


Parts = Generator[Part, int, None]


@contextmanager
def naming_item(modality: Modality, index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{modality} {index}: {error}") from error


def check_length(num_tokens: int, context_length: int, bound: str = "") -> None:
    if num_tokens >= context_length:
        raise InvalidRequest(
            f"the prompt has {bound}{num_tokens} tokens, but the context (`max_model_len`, or the KV pool "
            f"if that is smaller) holds {context_length}, and the answer needs at least one"
        )


class PromptBuilder:
    """For a model that takes text alone."""

    def __init__(self, family: Family, settings: Settings) -> None:
        self.tokenizer = Tokenizer(family.load_tokenizer())
        self._tokenize, self._transcribes = family.tokenize, family.transcribes
        spec = family.decoder_spec()
        self._vocab_size = spec.vocab_size + spec.extra_embeddings
        self._media_limits = (
            {family.modality: settings.media_limit(family.modality)}
            if isinstance(family, MediaFamily)
            else {}
        )
        # As in vLLM, with both of these off nothing is reused, the encoder's results included.
        self._reuses_media = settings.mm_processor_cache_gb > 0 or settings.enable_prefix_caching

    def parts(self, question: Question, params: SamplingParams, context_length: int) -> Parts:
        """The work is done as the parts are asked for."""
        for name, items in question.media.items():
            if items and not self._media_limits.get(name):
                raise InvalidRequest(f"this model takes no `{name}` input")
            if len(items) > (limit := self._media_limits.get(name, 0)):
                raise InvalidRequest(
                    f"`{name}` has {len(items)} items, but `limit_mm_per_prompt` allows {limit}"
                )
        if not (question.text or question.images or question.audio):
            raise InvalidRequest("the prompt is empty: send `text_input`, media or both")
        if len(question.text) > _MAX_TEXT_LENGTH:
            raise InvalidRequest(
                f"the text has {len(question.text)} characters, over the limit of {_MAX_TEXT_LENGTH}"
            )
        try:
            question.text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the text is not valid Unicode, at character {error.start}") from error
        if (params.language or params.task) and not self._transcribes:
            raise InvalidRequest("`language` and `task` are for a model that transcribes, such as Whisper")
        yield from self._parts(question, params, context_length)

    def check(self, prompt: Prompt, context_length: int) -> None:
        if not prompt.token_ids:
            raise InvalidRequest("the prompt is empty: its text makes no token")
        check_length(len(prompt.token_ids), context_length)
        if (largest := max(prompt.token_ids)) >= self._vocab_size:
            raise InvalidRequest(
                f"the prompt holds token {largest}, outside the vocabulary of {self._vocab_size}"
            )

    def _parts(self, question: Question, params: SamplingParams, context_length: int) -> Parts:
        yield Part(Prompt(self._tokenize(question.text, self.tokenizer)), as_sent=True)

    def _media_key(self, content_hash: bytes) -> bytes:
        return content_hash if self._reuses_media else os.urandom(32)
