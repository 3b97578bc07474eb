"""Prompts in which placeholders stand for images, audio clips or videos.

The text is tokenised with one placeholder token for each item. Each of these is then replaced with the
tokens that the model's processor gives for its item.
"""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from despina.engine.chat.formatted_prompt import ChatFormat
from despina.engine.chat.messages import Attachment, ChatMessage
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.media_processor import KeyedMedia, MediaProcessor, ProcessorCache
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.prompt_limits import check_length
from despina.engine.inputs.raw_input import RawInput, naming_item
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.inputs.video_prompt import split_text_off
from despina.engine.models.media_family import MediaFamily, PlacedMedia, served_media
from despina.engine.request import Prompt
from despina.errors import InvalidRequest
from despina.multimodal.documents import Page, is_document
from despina.multimodal.image import allow_pixels

_MAX_PAGES = 10_000  # of a document whose pages are prompts of their own


class _Unread(NamedTuple):
    """An item whose file has not been read yet."""

    number: int  # among the request's items of its modality
    attachment: Attachment


# What each use of one placeholder stands for, in the prompt's order.
_Queue = deque[_Unread | KeyedMedia]


@dataclass
class _Expansion:
    """A prompt whose placeholders are being replaced."""

    processor: MediaProcessor
    context_length: int
    num_images: int  # in the request. A document counts as one until it is opened, and then as its pages
    token_ids: list[int] = field(default_factory=list)
    placed: list[PlacedMedia] = field(default_factory=list)

    def place(self, item: KeyedMedia) -> None:
        start = len(self.token_ids)
        self.placed.append(PlacedMedia(item.key, start, item.media))
        self.token_ids.extend(item.media.token_ids)

    def check_length(self) -> None:
        """Refuse a prompt that is too long already, before any more costly work."""
        check_length(len(self.token_ids), self.context_length, is_partial=True)


class MediaPromptBuilder(PromptBuilder):
    """Builds prompts for a model that takes media among its text."""

    def __init__(self, family: MediaFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        # What the model itself can take in a prompt, whatever the settings allow.
        self._max_items = {part.modality: part.max_items for part in served_media(family, settings)}
        self._chat = ChatFormat(family, self.tokenizer, self.template)
        self._by_placeholder: dict[int, MediaFamily] = {}  # the family's part for each modality
        for part in family.modalities.values():
            self._by_placeholder[self.tokenizer.token_id(part.placeholder)] = part
        self._placeholders = [part.placeholder for part in family.modalities.values()]
        self._default_options = family.default_options(settings)
        allow_pixels(settings.max_image_pixels)  # for the processor
        self._cache = ProcessorCache(max_bytes=int(settings.mm_processor_cache_gb * 2**30))

    def of_tokens(self, token_ids: list[int]) -> Prompt:
        return self._family.assemble(token_ids, [])

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        text = self.written(raw)
        processor = self._new_processor(self._new_file_reader(raw), params)
        prompt = self._prompt(processor, text, raw.attachments, params, context_length)
        yield ChildPrompt(prompt, as_sent=text == raw.text)

    def by_page(
        self,
        text: str,
        images: list[Attachment],
        *,
        paged: int | None,
        params: SamplingParams,
        context_length: int,
        files: MediaReader,
    ) -> Iterator[Prompt]:
        """Yield the prompt for `text`, which has a placeholder for each of `images`.

        If the one at the index `paged` is a document, yield a prompt for each page, drawn as it is asked for.
        """
        text = self._trimmed(text)
        processor = self._new_processor(files, params)
        if paged is None:
            yield self._prompt(processor, text, images, params, context_length)
            return
        self._check_adapter(images, params)
        text_ids = self.tokenize(text, self.tokenizer)
        family = self._family.modalities["image"]
        image_id = self.tokenizer.token_id(family.placeholder)
        for page in self._each_page(processor, family, _Unread(paged, images[paged])):
            queues = self._queues(text_ids, images)
            queues[image_id][paged] = page
            yield self._expanded(text_ids, queues, _Expansion(processor, context_length, len(images)))

    def _chat_prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        processor = self._new_processor(self._new_file_reader(raw), params)
        return self._prompt(processor, self._trimmed(text), items, params, context_length)

    def _chat_tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        # As the processor does, the family adds the special tokens that the template has left out.
        return self.tokenize(self._trimmed(text), self.tokenizer)

    # The text.

    def written(self, raw: RawInput) -> str:
        """Return the text of `raw`, with a placeholder for each of its media items."""
        if not raw.has_media:
            return raw.text
        if not self._has_placeholder(raw):
            return self._with_placeholders(raw.text, raw.attachments)
        self._chat.warn_once_if_untemplated(raw.text)
        return raw.text

    def _has_placeholder(self, raw: RawInput) -> bool:
        video = self._family.video
        if video and raw.videos and video.placeholder in raw.text:
            return True
        return any(placeholder in raw.text for placeholder in self._placeholders)

    def _with_placeholders(self, text: str, items: list[Attachment]) -> str:
        """Add placeholders to a text that has none, and the chat template too if it lacks that."""
        if not self._chat.is_templated(text):
            message = ChatMessage("user", [*items, text])
            return self._trimmed(self.template.render([message]))
        counts = Counter(item.modality for item in items)
        placeholders = ""
        for modality, count in counts.items():
            placeholders += self._family.placeholders_of(modality, count)
        return self._chat.insert_placeholders(text, placeholders)

    def _trimmed(self, text: str) -> str:
        """Drop a stray line break before the template's BOS, or a second BOS would be prepended."""
        bos = self.tokenizer.bos
        trimmed = text.lstrip()
        if bos and trimmed.startswith(bos):
            return trimmed
        return text

    # The tokens.

    def _prompt(
        self,
        processor: MediaProcessor,
        text: str,
        items: list[Attachment],
        params: SamplingParams,
        context_length: int,
    ) -> Prompt:
        """Return the prompt for `text`, which has a placeholder for each of `items`."""
        self._check_adapter(items, params)
        text_ids = self.tokenize(text, self.tokenizer)
        queues = self._queues(text_ids, items)
        videos = [item for item in items if item.modality == "video"]
        if videos and self._family.video:
            image_id = self.tokenizer.token_id(self._family.placeholder)
            images = queues[image_id]
            text, queues[image_id] = self._with_videos(text, videos, images, processor, context_length)
            text_ids = self.tokenize(text, self.tokenizer)

        num_images = sum(item.modality == "image" for item in items)
        return self._expanded(text_ids, queues, _Expansion(processor, context_length, num_images))

    def _expanded(self, text_ids: list[int], queues: dict[int, _Queue], expansion: _Expansion) -> Prompt:
        """Replace each placeholder among `text_ids` with the next item of its queue."""
        for token_id in text_ids:
            if token_id not in queues:
                expansion.token_ids.append(token_id)
                continue
            entry = queues[token_id].popleft()
            if isinstance(entry, KeyedMedia):
                expansion.place(entry)
                continue
            expansion.check_length()
            with naming_item(entry.attachment, entry.number):
                self._place_file(expansion, self._by_placeholder[token_id], entry.attachment)
        return self._family.assemble(expansion.token_ids, expansion.placed)

    def _check_adapter(self, items: list[Attachment], params: SamplingParams) -> None:
        sent = {item.modality for item in items}
        for modality, part in self._family.modalities.items():
            if modality in sent and part.needs_adapter and not params.lora_name:
                raise InvalidRequest(
                    f"this model takes `{modality}` only through the LoRA adapter in its own folder; "
                    "list that folder in `multi_lora.json`, and give its name as `lora_name`"
                )

    def _new_processor(self, files: MediaReader, params: SamplingParams) -> MediaProcessor:
        defaults = self._default_options
        options = self._family.parse_options(params.mm_processor_kwargs, defaults, InvalidRequest)
        return MediaProcessor(
            self.settings,
            self._cache,
            files=files,
            options=defaults | options,
            private_key=partial(self._media_key, scope=scope_of(params)),
        )

    def _queues(self, text_ids: list[int], items: list[Attachment]) -> dict[int, _Queue]:
        """Return the images and the clips by their placeholder's id, and check their numbers."""
        queues: dict[int, _Queue] = {}
        for placeholder_id, part in self._by_placeholder.items():
            own_items = [item for item in items if item.modality == part.modality]
            count = len(own_items)
            limit = self._max_items.get(part.modality)
            if limit and count > limit:
                raise InvalidRequest(
                    f"`{part.modality}` has {count} items, but this model takes {limit} in a prompt"
                )
            _check_placeholders(part.modality, part.placeholder, text_ids.count(placeholder_id), count)
            queues[placeholder_id] = deque(_Unread(number, item) for number, item in enumerate(own_items))
        return queues

    def _with_videos(
        self,
        text: str,
        videos: list[Attachment],
        images: _Queue,
        processor: MediaProcessor,
        context_length: int,
    ) -> tuple[str, _Queue]:
        """Process `videos`, and return the text and the images' queue with them merged in.

        The words around a video's frames join the text beside them, so they go in before that is tokenised.
        An image's placeholder then stands for the rest, since a video's own need not be a token.
        """
        video = self._family.video
        assert video is not None
        _check_placeholders("video", video.placeholder, text.count(video.placeholder), len(videos))
        if len(videos) > 1 and not video.takes_several:
            raise InvalidRequest(f"`video` has {len(videos)} items, but this model takes 1 in a prompt")
        if video.replaces_marks:
            text = text.replace(video.placeholders(1), video.placeholder)

        image_placeholder = self._family.placeholder
        either = f"({re.escape(video.placeholder)}|{re.escape(image_placeholder)})"
        unread_videos = enumerate(videos)
        num_video_tokens = 0
        pieces = []
        queue: _Queue = deque()
        for piece in re.split(either, text):
            if piece == video.placeholder:
                check_length(num_video_tokens, context_length, is_partial=True)  # before more costly work
                number, item = next(unread_videos)
                with naming_item(item, number):
                    key, media = processor.process_video(video, processor.files.read(item.payload))
                num_video_tokens += len(media.token_ids)
                parts = split_text_off(media, self.tokenizer)
                pieces += [parts.before, image_placeholder, parts.after]
                queue.append(KeyedMedia(key, parts.media))
                continue
            pieces.append(piece)
            if piece == image_placeholder:
                queue.append(images.popleft())
        return "".join(pieces), queue

    def _place_file(self, expansion: _Expansion, family: MediaFamily, item: Attachment) -> None:
        """Append the tokens of an image, of a clip, or of all the pages of a document."""
        processor = expansion.processor
        files = processor.files
        data = files.read(item.payload)
        key = processor.key_of(family.modality, data)
        if family.modality != "image" or not is_document(data):
            expansion.place(processor.process(family, key, data))
            return

        pages = self._pages(data, num_other_images=expansion.num_images - 1, files=files)
        expansion.num_images += len(pages) - 1
        for number, page in enumerate(pages):
            page_key = key
            if number > 0:
                files.check_wanted()
                expansion.token_ids += self._between_images
                expansion.check_length()
                page_key += b"page %d" % number
            expansion.place(processor.process(family, page_key, page))

    def _pages(self, document: bytes, num_other_images: int, files: MediaReader) -> list[Page]:
        """List a document's pages, each of which counts as an image."""
        limit = self.settings.media_limit("image")
        cause = "`limit_mm_per_prompt` allows"
        model_limit = self._max_items.get("image")
        if model_limit and model_limit < limit:
            limit = model_limit
            cause = "this model takes"
        room = limit - num_other_images
        numbers = files.call("page_numbers", document, room + 1, self.settings.max_image_pixels)
        if len(numbers) > room:
            raise InvalidRequest(
                f"it has more than {room} pages or pieces of long pages, each of which is an image, "
                f"and {cause} {limit} in a prompt"
            )
        return [Page(document, number, piece) for number, piece in numbers]

    def _each_page(
        self, processor: MediaProcessor, family: MediaFamily, item: _Unread
    ) -> Iterator[KeyedMedia]:
        """Process an image, or a document's pages one at a time. A long page is shrunk, and not cut."""
        files = processor.files
        with naming_item(item.attachment, item.number):
            data = files.read(item.attachment.payload)
            key = processor.key_of("image", data)
            if not is_document(data):
                yield processor.process(family, key, data)
                return
            may_cut = False
            numbers = files.call(
                "page_numbers", data, _MAX_PAGES + 1, self.settings.max_image_pixels, may_cut
            )
            if len(numbers) > _MAX_PAGES:
                raise InvalidRequest(f"it has more than {_MAX_PAGES} pages; split it")
            for number, piece in numbers:
                page_key = key + b"whole page %d" % number
                yield processor.process(family, page_key, Page(data, number, piece, may_cut))

    @cached_property
    def _between_images(self) -> list[int]:
        """The tokens that the chat template writes between two adjacent images."""
        token_ids = self.tokenize(self._chat.two_items(), self.tokenizer)
        image_id = self.tokenizer.token_id(self._family.placeholder)
        first = token_ids.index(image_id)
        second = token_ids.index(image_id, first + 1)
        return token_ids[first + 1 : second]


def _check_placeholders(modality: str, placeholder: str, num_found: int, num_items: int) -> None:
    if num_found != num_items:
        raise InvalidRequest(
            f"the prompt holds {num_found} {placeholder} placeholders, but `{modality}` has {num_items} items"
        )
