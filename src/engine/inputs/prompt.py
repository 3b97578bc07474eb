"""Builds a prompt's tokens from a request's text, and checks every prompt."""

import logging
import os
import re
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from despina.engine.chat.messages import Attachment, ChatMessage, attachments_in, read_messages, texts_in
from despina.engine.chat.renderer import ChatRenderer, refuse_chat_options
from despina.engine.chat.reply_parser import ReplyPlan
from despina.engine.chat.template import ChatTemplate
from despina.engine.config.settings import Modality, Settings
from despina.engine.inputs.cache_scope import SharedHeads, private_key, scope_of
from despina.engine.inputs.media_decoder import MediaDecoder, MediaReader
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.request import CacheScope, LogitsRule, Prompt, TokenFilter
from despina.engine.structured_output.params import ReplyGrammar
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import DespinaError, EngineError, InvalidRequest, describe
from despina.multimodal.files import is_url

logger = logging.getLogger(__name__)

_URL_IN_JSON = re.compile(rb'"\s{0,64}http', re.IGNORECASE)
_CHUNK_LENGTH = 1 << 15  # characters, of a long text whose tokens are counted
_BOUNDARY_TOKENS = 32  # the most tokens that cutting a text into two chunks can add


@dataclass(frozen=True)
class RawInput:
    """A request's input, as it was sent. A media item is a file's bytes, its base64, a data URL or a URL."""

    text: str
    images: Sequence[bytes | str] = ()
    audio: Sequence[bytes | str] = ()
    messages: bytes = b""  # JSON, in place of the text and the media; it is parsed on a worker
    closed_inputs: Mapping[str, str] = field(default_factory=dict)  # media that cannot be served, and why
    embedding_request: bytes | None = None  # JSON, in place of all the rest
    token_ids: Sequence[int] = ()  # likewise
    videos: Sequence[bytes | str] = ()
    has_ended: threading.Event = field(default_factory=threading.Event)  # once set, work on its files stops

    @property
    def media(self) -> dict[Modality, Sequence[bytes | str]]:
        """Return the media items by modality, not counting those inside `messages`."""
        return {"image": self.images, "audio": self.audio, "video": self.videos}

    @property
    def has_media(self) -> bool:
        return any(self.media.values())

    @property
    def attachments(self) -> list[Attachment]:
        return [Attachment(modality, item) for modality, items in self.media.items() for item in items]


@dataclass(frozen=True)
class ChildPrompt:
    """The prompt of one child request. Most inputs make one; a transcription makes one for each window."""

    prompt: Prompt
    as_sent: bool = False  # we added no template and no placeholder
    filters: tuple[TokenFilter | None, TokenFilter | None] = (None, None)  # for the first token, and the rest
    rule: LogitsRule | None = None
    own_max_tokens: int = 0  # above 0, the child's default limit. The request's then only cuts the output
    origin: Any = None  # for the parent request: what the prompt was made from, such as a window of speech
    embedding_size: int = 0  # above 0, the output is an embedding
    reply: ReplyPlan | None = None  # if the output is to be taken apart
    reply_grammar: ReplyGrammar | None = None  # in place of the request's `structured_outputs`


@contextmanager
def naming_item(item: Attachment, index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        place = f" (`{item.place}`)" if item.place else ""
        raise InvalidRequest(f"{item.modality} {index}{place}: {error}") from error


def check_length(num_tokens: int, context_length: int, bound: str = "") -> None:
    if num_tokens >= context_length:
        raise InvalidRequest(
            f"the prompt has {bound}{num_tokens} tokens, but the context (`max_model_len`, or the KV pool "
            f"if that is smaller) holds {context_length}, and the output needs at least one"
        )


class PromptBuilder:
    """Builds prompts for a text-only model. Subclasses add media."""

    def __init__(self, family: Family, settings: Settings) -> None:
        source = family.load_tokenizer()
        video = family.video if isinstance(family, MediaFamily) else None
        self.settings = settings
        self.tokenizer = Tokenizer(source, [video.placeholder] if video else [])
        self.template = ChatTemplate(
            family, source, self.tokenizer, settings.chat_template, settings.chat_template_content_format
        )
        self._renderer = ChatRenderer(self.template, source, self.tokenizer, settings)
        self._heads = SharedHeads(self._chat_tokens)
        self.special_tokens: dict[str, Any] = source.special_tokens_map
        self.tokenize = family.tokenize
        self.transcribes = family.transcribes
        self._scores_prompts = not (family.transcribes or family.bidirectional_prompt)
        spec = family.decoder_spec()
        self._vocab_size = spec.vocab_size + spec.extra_embeddings
        modalities = list(family.modalities) if isinstance(family, MediaFamily) else []
        modalities += ["video"] if video or family.transcribes else []  # Whisper takes a video's sound
        self._media_limits = {modality: settings.media_limit(modality) for modality in modalities}
        self.takes_media = any(self._media_limits.values())
        self.decoder = MediaDecoder(list(modalities), settings.max_image_pixels)
        # As in vLLM, with both of these off nothing is reused, the encoder's results included.
        self._reuses_media = settings.mm_processor_cache_gb > 0 or settings.enable_prefix_caching

    def build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        """Check `raw` and yield its child prompts. The work is done lazily, as they are read."""
        try:
            self._check_params(params)
            if not raw.messages:
                refuse_chat_options(params)
            if raw.messages:
                messages = self._checked_messages(raw, context_length)
                chat = self._renderer.render(messages, params)
                prompt = self._chat_prompt(raw, chat.text, attachments_in(messages), params, context_length)
                prompt = self._with_shared_head(prompt, messages, params)
                yield ChildPrompt(prompt, reply=chat.reply, reply_grammar=chat.grammar)
            elif raw.token_ids:
                yield ChildPrompt(self._token_prompt(raw, context_length), as_sent=True)
            else:
                self._check_input(raw, context_length)
                yield from self._build(raw, params, context_length)
        except DespinaError:
            raise
        except Exception as error:
            # Its message may quote the input, so only the client sees that.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("Building a prompt failed with %s:\n%s", type(error).__name__, frames)
            raise EngineError(describe(error)) from error

    def of_tokens(self, token_ids: list[int]) -> Prompt:
        return Prompt(token_ids)

    def may_fetch(self, raw: RawInput) -> bool:
        """Return whether `raw` may wait on the network, and so should not hold a worker that others need."""
        return bool(self.settings.allowed_media_domains) and (
            any(is_url(item) for items in raw.media.values() for item in items)
            or bool(_URL_IN_JSON.search(raw.messages))
        )

    def check(self, prompt: Prompt, context_length: int) -> None:
        if not prompt.token_ids:
            raise InvalidRequest("the prompt is empty: its text makes no token")
        check_length(len(prompt.token_ids), context_length)
        self.check_token_ids(prompt.token_ids)

    def check_token_ids(self, token_ids: Sequence[int]) -> None:
        size = self._vocab_size
        for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= extreme < size:
                raise InvalidRequest(f"the prompt holds token {extreme}, outside the vocabulary of {size}")

    def _check_params(self, params: SamplingParams) -> None:
        for name, setting in (
            ("n", "max_n"),
            ("logprobs", "max_logprobs"),
            ("prompt_logprobs", "max_logprobs"),
        ):
            value = getattr(params, name) or 0
            limit = getattr(self.settings, setting)
            if value > limit:
                raise InvalidRequest(f"`{name}` is {value}, over the limit of {limit} (`{setting}`)")
        if params.prompt_logprobs is not None and not self._scores_prompts:
            raise InvalidRequest("this model does not predict its prompt, and so has no `prompt_logprobs`")
        if (params.language or params.task) and not self.transcribes:
            raise InvalidRequest("`language` and `task` are for a model that transcribes, such as Whisper")

    def _check_input(self, raw: RawInput, context_length: int) -> None:
        self._check_counts({name: len(items) for name, items in raw.media.items()}, raw)
        if not (raw.text or raw.has_media):
            raise InvalidRequest("the prompt is empty: send `text_input`, media or `messages`")
        self.check_text(raw.text, context_length)

    def check_text(self, text: str, context_length: int) -> None:
        limit = self.settings.max_text_bytes
        try:
            num_bytes = len(text) if len(text) > limit else len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the text is not valid Unicode, at character {error.start}") from error
        if num_bytes > limit:
            raise InvalidRequest(
                f"the text has at least {num_bytes} bytes, over the limit of {limit} (`max_text_bytes`)"
            )
        self._check_long_text(text, context_length)

    def _token_prompt(self, raw: RawInput, context_length: int) -> Prompt:
        if raw.text or raw.has_media:
            raise InvalidRequest("`prompt_token_ids` is the whole prompt: send no `text_input` or media")
        if self.transcribes:
            raise InvalidRequest("this model transcribes speech: send `audio`, not `prompt_token_ids`")
        check_length(len(raw.token_ids), context_length)
        return self.of_tokens(list(raw.token_ids))

    def _checked_messages(self, raw: RawInput, context_length: int) -> list[ChatMessage]:
        if raw.text or raw.has_media or raw.token_ids:
            raise InvalidRequest("`messages` is the whole prompt: send no `text_input`, media or token ids")
        if self.transcribes:
            raise InvalidRequest("this model transcribes speech: send `audio`, not `messages`")
        messages = read_messages(raw.messages, self.settings, context_length)
        modalities = [item.modality for item in attachments_in(messages)]
        texts = texts_in(messages)
        self._check_counts({name: modalities.count(name) for name in raw.media}, raw)
        self._check_long_text("".join(texts), context_length)
        return messages

    def _check_counts(self, counts: Mapping[Modality, int], raw: RawInput) -> None:
        for name, count in counts.items():
            if count and name in raw.closed_inputs:
                raise InvalidRequest(raw.closed_inputs[name])
            if count and not self._media_limits.get(name):
                raise InvalidRequest(f"this model takes no `{name}` input")
            if count > (limit := self._media_limits.get(name, 0)):
                raise InvalidRequest(f"`{name}` has {count} items, but `limit_mm_per_prompt` allows {limit}")

    def _check_long_text(self, text: str, context_length: int) -> None:
        """Refuse an over-long `text` chunk by chunk: tokenising megabytes takes seconds and gigabytes."""
        if len(text) > max(_CHUNK_LENGTH, 4 * context_length):
            num_tokens = 0
            for start in range(0, len(text), _CHUNK_LENGTH):
                num_tokens += len(self.tokenizer.encode(text[start : start + _CHUNK_LENGTH], False))
                num_tokens -= _BOUNDARY_TOKENS
                check_length(num_tokens, context_length, "more than ")

    def _chat_prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        return Prompt(self._chat_tokens(text))

    def _chat_tokens(self, text: str) -> list[int]:
        # As in transformers, a text model's template writes every special token, BOS included.
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _with_shared_head(
        self, prompt: Prompt, messages: list[ChatMessage], params: SamplingParams
    ) -> Prompt:
        """Mark the tokens before the first user turn as shared, if the request names its user."""
        scope = scope_of(params)
        if not scope.user:
            return prompt
        head = self._renderer.render_head(messages, params)
        return replace(prompt, num_shared_tokens=self._heads.count_shared(prompt.token_ids, head, scope))

    def _new_file_reader(self, raw: RawInput) -> MediaReader:
        return MediaReader(self.decoder, self.settings, raw.has_ended)

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        yield ChildPrompt(Prompt(self.tokenize(raw.text, self.tokenizer)), as_sent=True)

    def _media_key(self, content_hash: bytes, scope: CacheScope) -> bytes:
        """Return an item's key in the processor's cache, the core's channel, the encoder's and the KV's."""
        if not self._reuses_media:
            return os.urandom(32)
        return private_key(content_hash, scope)
