"""Prompts in which placeholders stand for images or audio clips."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cachetools import LRUCache, cached
from PIL import Image

from despina.engine.config.settings import Settings
from despina.engine.inputs.chat_format import ChatFormat
from despina.engine.inputs.chat_messages import Attachment, ChatMessage
from despina.engine.inputs.prompt import ChildPrompt, PromptBuilder, RawInput, check_length, naming_item
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import MediaFamily, Options, PlacedMedia, ProcessedMedia, served_media
from despina.engine.scheduler.request import Prompt
from despina.errors import InvalidRequest, describe
from despina.multimodal.budget import Budget
from despina.multimodal.files import FileReader
from despina.multimodal.image import allow_pixels, widen_thin_image


class MediaPromptBuilder(PromptBuilder):
    def __init__(self, family: MediaFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family, self._families = family, family.modalities
        self._max_items = {part.modality: part.max_items for part in served_media(family, settings)}
        self._chat = ChatFormat(family, self.tokenizer, self.template)
        self._by_placeholder = {
            self.tokenizer.token_id(one.placeholder): one for one in self._families.values()
        }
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
        if as_sent := not items or any(one.placeholder in text for one in self._families.values()):
            if items:
                self._chat.warn_once_if_untemplated(text)
        elif self._chat.is_templated(text):
            counts = Counter(item.modality for item in items)
            placeholders = (
                self._families[modality].placeholders(count) for modality, count in counts.items()
            )
            text = self._chat.insert_placeholders(text, "".join(placeholders))
        else:
            text = self._trimmed(self.template.render([ChatMessage("user", [*items, text])]))
        yield ChildPrompt(self._prompt(raw, text, items, params, context_length), as_sent)

    def _chat_prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        return self._prompt(raw, self._trimmed(text), items, params, context_length)

    def _trimmed(self, text: str) -> str:
        bos = self.tokenizer.bos
        # If a stray line break preceded the template's BOS, a second BOS would be prepended.
        return text.lstrip() if bos and text.lstrip().startswith(bos) else text

    def _prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        family = self._family
        options = self._default_options | family.parse_options(
            params.mm_processor_kwargs, self._default_options, InvalidRequest
        )
        text_ids = self.tokenize(text, self.tokenizer)
        for placeholder_id, part in self._by_placeholder.items():
            count = sum(item.modality == part.modality for item in items)
            sent = f"`{part.modality}` has {count} items"
            if (limit := self._max_items.get(part.modality)) and count > limit:
                raise InvalidRequest(f"{sent}, but this model takes {limit} in a prompt")
            if (found := text_ids.count(placeholder_id)) != count:
                raise InvalidRequest(f"the prompt holds {found} {part.placeholder} placeholders, but {sent}")
        return self._expand(text_ids, items, self._new_file_reader(raw), options, context_length)

    def _expand(
        self,
        text_ids: list[int],
        items: list[Attachment],
        files: FileReader,
        options: Options,
        context_length: int,
    ) -> Prompt:
        """Replace each placeholder in `text_ids` with the tokens of the next of its kind of `items`."""
        token_ids: list[int] = []
        placed: list[PlacedMedia] = []
        settings = json.dumps(options, sort_keys=True).encode()
        queues = {name: enumerate([one for one in items if one.modality == name]) for name in self._families}
        for token_id in text_ids:
            if (family := self._by_placeholder.get(token_id)) is None:
                token_ids.append(token_id)
                continue
            check_length(len(token_ids), context_length, "more than ")  # before more costly work
            index, item = next(queues[family.modality])
            with naming_item(item, index):
                data = files.read(item.payload)
                content = hashlib.sha256(data).digest() + family.modality.encode() + settings
                key = self._media_key(hashlib.sha256(content).digest())
                placed.append(
                    PlacedMedia(key, len(token_ids), self._process_once(key, family, data, options))
                )
            token_ids += placed[-1].media.token_ids
        return self._family.assemble(token_ids, placed)

    def _process(self, key: bytes, family: MediaFamily, data: bytes, options: Options) -> ProcessedMedia:
        with self._pixels.reserve(family.check(data, self.settings, self.decoder.call)):
            return self._run_processor(family, family.decode(data, self.decoder.call), options)

    def _run_processor(self, family: MediaFamily, media: Any, options: Options) -> ProcessedMedia:
        try:
            return family.process(media, options)
        except InvalidRequest:
            raise
        except Exception as error:
            # Some processors scale a thin image's short edge to zero, and some refuse its aspect ratio.
            if isinstance(media, Image.Image) and (thicker := widen_thin_image(media)):
                return self._run_processor(family, thicker, options)
            raise InvalidRequest(f"the model's processor cannot take it: {describe(error)}") from error
