"""Prompts in which markers stand for images or audio clips."""

import hashlib
import json
import threading
from collections.abc import Sequence

from cachetools import LRUCache, cached

from despina.engine.chat_format import ChatFormat
from despina.engine.core.request import Prompt
from despina.engine.models.media_family import MediaFamily, Options, PlacedMedia, ProcessedMedia
from despina.engine.prompt import Part, Parts, PromptBuilder, Question, check_length, naming_item
from despina.engine.sampling_params import SamplingParams
from despina.engine.settings import Settings
from despina.errors import InvalidRequest, describe
from despina.multimodal.payload import file_bytes


class MediaPromptBuilder(PromptBuilder):
    def __init__(self, family: MediaFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        self._chat = ChatFormat(family, self.tokenizer, settings.chat_template)
        self._marker_id = self.tokenizer.token_id(family.marker)
        self._default_options = family.default_options(settings)
        cache: LRUCache[bytes, ProcessedMedia] = LRUCache(
            int(settings.mm_processor_cache_gb * 2**30), lambda media: media.num_bytes
        )
        self._process_once = cached(cache, key=lambda key, *_: key, lock=threading.Lock())(self._process)

    def _parts(self, question: Question, params: SamplingParams, context_length: int) -> Parts:
        family, text = self._family, question.text
        options = self._default_options | family.parse_options(
            params.mm_processor_kwargs, self._default_options, InvalidRequest
        )
        payloads = question.media[family.modality]
        sent = f"`{family.modality}` has {len(payloads)} items"
        if family.max_items and len(payloads) > family.max_items:
            raise InvalidRequest(f"{sent}, but this model takes {family.max_items} in a prompt")
        if as_sent := not payloads or family.marker in text:
            if payloads:
                self._chat.warn_once_if_untemplated(text)
        elif self._chat.has_turns(text):
            text = self._chat.insert_markers(text, len(payloads))
        else:
            text = self._chat.wrap(self.tokenizer.escape(text), len(payloads))
        marked = self._tokenize(text, self.tokenizer)
        if (num_markers := marked.count(self._marker_id)) != len(payloads):
            raise InvalidRequest(f"the prompt holds {num_markers} {family.marker} markers, but {sent}")
        yield Part(self._expand(marked, payloads, options, context_length), as_sent)

    def _expand(
        self, marked: list[int], payloads: Sequence[bytes | str], options: Options, context_length: int
    ) -> Prompt:
        """Put each item's own tokens in the place of its marker."""
        token_ids: list[int] = []
        placed: list[PlacedMedia] = []
        settings = json.dumps(options, sort_keys=True).encode()
        for token_id in marked:
            if token_id != self._marker_id:
                token_ids.append(token_id)
                continue
            check_length(len(token_ids), context_length, "more than ")  # before more costly work
            with naming_item(self._family.modality, len(placed)):
                data = file_bytes(payloads[len(placed)])
                key = self._media_key(hashlib.sha256(hashlib.sha256(data).digest() + settings).digest())
                placed.append(PlacedMedia(key, len(token_ids), self._process_once(key, data, options)))
            token_ids += placed[-1].media.token_ids
        return self._family.assemble(token_ids, placed)

    def _process(self, key: bytes, data: bytes, options: Options) -> ProcessedMedia:
        media = self._family.decode(data)
        try:
            return self._family.process(media, options)
        except InvalidRequest:
            raise
        except Exception as error:
            raise InvalidRequest(f"the model's processor cannot take it: {describe(error)}") from error
