"""Prompts in which placeholders stand for images, audio clips or videos."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

from cachetools import LRUCache, cached
from PIL import Image

from despina.engine.chat.formatted_prompt import ChatFormat
from despina.engine.chat.messages import Attachment, ChatMessage
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.prompt_limits import check_length
from despina.engine.inputs.raw_input import RawInput, naming_item
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.inputs.video_prompt import VideoInText, read_video, split_text_off
from despina.engine.models.media_family import MediaFamily, served_media
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.request import CacheScope, Prompt
from despina.errors import InvalidRequest, describe
from despina.multimodal.documents import Page, is_document
from despina.multimodal.image import allow_pixels, widen_thin_image


class _Keyed(NamedTuple):
    key: bytes
    media: ProcessedMedia


def _check_placeholders(modality: str, placeholder: str, found: int, num_items: int) -> None:
    if found != num_items:
        raise InvalidRequest(
            f"the prompt holds {found} {placeholder} placeholders, but `{modality}` has {num_items} items"
        )


class MediaPromptBuilder(PromptBuilder):
    def __init__(self, family: MediaFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        self._families = family.modalities
        self._max_items = {part.modality: part.max_items for part in served_media(family, settings)}
        self._chat = ChatFormat(family, self.tokenizer, self.template)
        self._by_placeholder = {
            self.tokenizer.token_id(one.placeholder): one for one in self._families.values()
        }
        self._default_options = family.default_options(settings)
        allow_pixels(settings.max_image_pixels)  # for the processor
        cache: LRUCache[bytes, ProcessedMedia] = LRUCache(
            int(settings.mm_processor_cache_gb * 2**30), lambda media: media.num_bytes
        )
        self._make_once = cached(cache, key=lambda key, _: key, lock=threading.Lock())(lambda _, make: make())

    def of_tokens(self, token_ids: list[int]) -> Prompt:
        return self._family.assemble(token_ids, [])

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        text = raw.text
        items = raw.attachments
        placeholders = [one.placeholder for one in self._families.values()]
        placeholders += [self._family.video.placeholder] if self._family.video and raw.videos else []
        if as_sent := not items or any(one in text for one in placeholders):
            if items:
                self._chat.warn_once_if_untemplated(text)
        elif self._chat.is_templated(text):
            counts = Counter(item.modality for item in items)
            inserted = (self._family.placeholders_of(*both) for both in counts.items())
            text = self._chat.insert_placeholders(text, "".join(inserted))
        else:
            text = self._trimmed(self.template.render([ChatMessage("user", [*items, text])]))
        yield ChildPrompt(self._prompt(raw, text, items, params, context_length), as_sent)

    def _chat_prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        return self._prompt(raw, self._trimmed(text), items, params, context_length)

    def _chat_tokens(self, text: str) -> list[int]:
        return self.tokenize(self._trimmed(text), self.tokenizer)

    def _trimmed(self, text: str) -> str:
        bos = self.tokenizer.bos
        # If a stray line break preceded the template's BOS, a second BOS would be prepended.
        return text.lstrip() if bos and text.lstrip().startswith(bos) else text

    def _prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        family = self._family
        scope = scope_of(params)
        options = self._default_options | family.parse_options(
            params.mm_processor_kwargs, self._default_options, InvalidRequest
        )
        text_ids = self.tokenize(text, self.tokenizer)
        files = self._new_file_reader(raw)
        queues: dict[int, list[tuple[int, Attachment] | _Keyed]] = {}  # by placeholder, in the prompt's order
        for placeholder_id, part in self._by_placeholder.items():
            queues[placeholder_id] = [*enumerate(item for item in items if item.modality == part.modality)]
            count = len(queues[placeholder_id])
            if (limit := self._max_items.get(part.modality)) and count > limit:
                raise InvalidRequest(
                    f"`{part.modality}` has {count} items, but this model takes {limit} in a prompt"
                )
            _check_placeholders(part.modality, part.placeholder, text_ids.count(placeholder_id), count)
        if family.video and (videos := [item for item in items if item.modality == "video"]):
            own = family.video.placeholder
            _check_placeholders("video", own, text.count(own), len(videos))
            if family.video.replaces_marks:
                text = text.replace(family.video.placeholders(1), own)
            # Words around a video's frames join the text beside them, so they go in before it is tokenised.
            # An image's placeholder then stands for the rest: a video's own need not be a token.
            ready = self._videos(videos, files, options, scope, context_length)
            image_id = self.tokenizer.token_id(family.placeholder)
            images, queues[image_id] = iter(queues[image_id]), []

            def replacement(match: re.Match[str]) -> str:
                if match[0] != own:
                    queues[image_id].append(next(images))
                    return match[0]
                key, (before, media, after) = next(ready)
                queues[image_id].append(_Keyed(key, media))
                return before + family.placeholder + after

            text = re.sub(f"{re.escape(own)}|{re.escape(family.placeholder)}", replacement, text)
            text_ids = self.tokenize(text, self.tokenizer)
        return self._expand(text_ids, queues, files, options, scope, context_length)

    def _videos(
        self,
        items: list[Attachment],
        files: MediaReader,
        options: Options,
        scope: CacheScope,
        context_length: int,
    ) -> Iterator[tuple[bytes, VideoInText]]:
        video = self._family.video
        num_tokens = 0
        assert video is not None
        for index, item in enumerate(items):
            check_length(num_tokens, context_length, is_partial=True)  # before more costly work
            with naming_item(item, index):
                key = self._key("video", data := files.read(item.payload), options, scope)
                make = partial(read_video, video, data, options, self.settings, files)
                media = self._make_once(key, make)
            num_tokens += len(media.token_ids)
            yield key, split_text_off(media, self.tokenizer)

    def _expand(
        self,
        text_ids: list[int],
        queues: dict[int, list[tuple[int, Attachment] | _Keyed]],
        files: MediaReader,
        options: Options,
        scope: CacheScope,
        context_length: int,
    ) -> Prompt:
        """Replace each placeholder in `text_ids` with the tokens of the next item in its queue."""
        token_ids: list[int] = []
        placed: list[PlacedMedia] = []
        counts = {id_: sum(not isinstance(one, _Keyed) for one in queue) for id_, queue in queues.items()}

        def place(key: bytes, media: ProcessedMedia) -> None:
            placed.append(PlacedMedia(key, len(token_ids), media))
            token_ids.extend(media.token_ids)

        for token_id in text_ids:
            if (family := self._by_placeholder.get(token_id)) is None:
                token_ids.append(token_id)
            elif isinstance(entry := queues[token_id].pop(0), _Keyed):
                place(*entry)
            else:
                index, item = entry
                check_length(len(token_ids), context_length, is_partial=True)  # before more costly work
                with naming_item(item, index):
                    key = self._key(family.modality, data := files.read(item.payload), options, scope)
                    is_image = family.modality == "image"
                    pages = self._pages(data, counts[token_id] - 1, files) if is_image else [data]
                    counts[token_id] += len(pages) - 1
                    for number, page in enumerate(pages):
                        if number:
                            files.check_wanted()
                            token_ids += self._between_images
                            check_length(len(token_ids), context_length, is_partial=True)
                        own = key + (b"page %d" % number if number else b"")
                        place(own, self._make_once(own, partial(self._process, family, page, options, files)))
        return self._family.assemble(token_ids, placed)

    def _pages(self, data: bytes, num_other_images: int, files: MediaReader) -> list[bytes | Page]:
        """Return a document's pages, or else the one image that `data` is."""
        if not is_document(data):
            return [data]
        allowed = self.settings.media_limit("image")
        taken = self._max_items.get("image")
        room = (limit := min(allowed, taken or allowed)) - num_other_images
        numbers = files.call("page_numbers", data, room + 1, self.settings.max_image_pixels)
        if len(numbers) > room:
            cause = "`limit_mm_per_prompt` allows" if limit == allowed else "this model takes"
            raise InvalidRequest(
                f"it has more than {room} pages or pieces of long pages, each of which is an image, "
                f"and {cause} {limit} in a prompt"
            )
        return [Page(data, number, piece) for number, piece in numbers]

    @cached_property
    def _between_images(self) -> list[int]:
        token_ids = self.tokenize(self._chat.two_items(), self.tokenizer)
        start = token_ids.index(image_id := self.tokenizer.token_id(self._family.placeholder)) + 1
        return token_ids[start : token_ids.index(image_id, start)]

    def _key(self, modality: str, data: bytes, options: Options, scope: CacheScope) -> bytes:
        settings = json.dumps([modality, options], sort_keys=True).encode()
        return self._media_key(hashlib.sha256(hashlib.sha256(data).digest() + settings).digest(), scope)

    def _process(
        self, family: MediaFamily, data: bytes | Page, options: Options, files: MediaReader
    ) -> ProcessedMedia:
        with files.reserve(family.check(data, self.settings, files.call)):
            return self._run_processor(family, family.decode(data, files.call), options)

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
