"""Prompts in which placeholders stand for images or audio clips."""

import hashlib
import json
import threading
from collections.abc import Iterator
from typing import Any

from cachetools import LRUCache, cached
from PIL import Image

from despina.engine.config.settings import Settings
from despina.engine.inputs.chat_format import ChatFormat
from despina.engine.inputs.chat_messages import Attachment, ChatMessage, attachments_in
from despina.engine.inputs.prompt import ChildPrompt, PromptBuilder, RawInput, check_length, naming_item
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import MediaFamily, Options, PlacedMedia, ProcessedMedia
from despina.engine.scheduler.request import Prompt
from despina.errors import InvalidRequest, describe
from despina.multimodal.budget import Budget
from despina.multimodal.files import FileReader
from despina.multimodal.image import allow_pixels, widen_thin_image


class MediaPromptBuilder(PromptBuilder):
    def __init__(self, family: MediaFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family, self._max_items = family, family.max_items if self.takes_media else None
        self._chat = ChatFormat(family, self.tokenizer, self._template)
        self._placeholder_id = self.tokenizer.token_id(family.placeholder)
        self._default_options = family.default_options(settings)
        allow_pixels(settings.max_image_pixels)  # for the processor
        self._pixels = Budget(settings.max_image_pixels)  # of all the images being decoded and processed
        cache: LRUCache[bytes, ProcessedMedia] = LRUCache(
            int(settings.mm_processor_cache_gb * 2**30), lambda media: media.num_bytes
        )
        self._process_once = cached(cache, key=lambda key, *_: key, lock=threading.Lock())(self._process)

    def of_tokens(self, token_ids: list[int]) -> Prompt:
        return self._family.assemble(token_ids, [])

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        text, items = raw.text, raw.attachments
        if as_sent := not items or self._family.placeholder in text:
            if items:
                self._chat.warn_once_if_untemplated(text)
        elif self._chat.is_templated(text):
            text = self._chat.insert_placeholders(text, len(items))
        else:
            text = self._render([ChatMessage("user", [*items, text])])
        yield ChildPrompt(self._prompt(raw, text, items, params, context_length), as_sent)

    def _chat_prompt(
        self, raw: RawInput, messages: list[ChatMessage], params: SamplingParams, context_length: int
    ) -> ChildPrompt:
        text, items = self._render(messages), attachments_in(messages)
        return ChildPrompt(self._prompt(raw, text, items, params, context_length))

    def _render(self, messages: list[ChatMessage]) -> str:
        text, bos = self._template.render(messages), self.tokenizer.bos
        # If a stray line break preceded the template's BOS, a second BOS would be prepended.
        return text.lstrip() if bos and text.lstrip().startswith(bos) else text

    def _prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        family = self._family
        options = self._default_options | family.parse_options(
            params.mm_processor_kwargs, self._default_options, InvalidRequest
        )
        sent = f"`{family.modality}` has {len(items)} items"
        if self._max_items and len(items) > self._max_items:
            raise InvalidRequest(f"{sent}, but this model takes {self._max_items} in a prompt")
        text_ids = self._tokenize(text, self.tokenizer)
        if (num_placeholders := text_ids.count(self._placeholder_id)) != len(items):
            raise InvalidRequest(
                f"the prompt holds {num_placeholders} {family.placeholder} placeholders, but {sent}"
            )
        return self._expand(text_ids, items, self._new_file_reader(raw), options, context_length)

    def _expand(
        self,
        text_ids: list[int],
        items: list[Attachment],
        files: FileReader,
        options: Options,
        context_length: int,
    ) -> Prompt:
        """Replace each placeholder in `text_ids` with the tokens of the next of `items`."""
        token_ids: list[int] = []
        placed: list[PlacedMedia] = []
        settings = json.dumps(options, sort_keys=True).encode()
        for token_id in text_ids:
            if token_id != self._placeholder_id:
                token_ids.append(token_id)
                continue
            check_length(len(token_ids), context_length, "more than ")  # before more costly work
            with naming_item(items[len(placed)], len(placed)):
                data = files.read(items[len(placed)].payload)
                key = self._media_key(hashlib.sha256(hashlib.sha256(data).digest() + settings).digest())
                placed.append(PlacedMedia(key, len(token_ids), self._process_once(key, data, options)))
            token_ids += placed[-1].media.token_ids
        return self._family.assemble(token_ids, placed)

    def _process(self, key: bytes, data: bytes, options: Options) -> ProcessedMedia:
        with self._pixels.reserve(self._family.check(data, self.settings, self.decoder.call)):
            return self._run_processor(self._family.decode(data, self.decoder.call), options)

    def _run_processor(self, media: Any, options: Options) -> ProcessedMedia:
        try:
            return self._family.process(media, options)
        except InvalidRequest:
            raise
        except Exception as error:
            # Some processors scale a thin image's short edge to zero, and some refuse its aspect ratio.
            if isinstance(media, Image.Image) and (thicker := widen_thin_image(media)):
                return self._run_processor(thicker, options)
            raise InvalidRequest(f"the model's processor cannot take it: {describe(error)}") from error
