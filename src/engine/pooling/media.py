"""Builds the prompts of the inputs that have images or messages, for vectors and scores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import msgspec

from despina.engine.chat.message_reader import read_messages
from despina.engine.chat.messages import Attachment, ChatMessage, Part, attachments_in, texts_in
from despina.engine.config.recipe import Recipe
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.family_summary import PromptFamily
from despina.engine.pooling.templates import PoolingTemplate
from despina.engine.pooling.wire import Item
from despina.engine.request import Prompt
from despina.errors import InvalidRequest

if TYPE_CHECKING:
    from despina.engine.inputs.media_prompt import MediaPromptBuilder


class MediaInputs:
    """Builds one model's prompts for items. Any thread may use it."""

    def __init__(
        self, family: PromptFamily, recipe: Recipe, prompts: PromptBuilder, template: PoolingTemplate | None
    ) -> None:
        self._family = family
        self._recipe = recipe
        self._prompts = prompts
        self._pair_template = template
        self._template = None if recipe.leaves_texts_bare else template
        self._lone_image_prompt = family.media_family.lone_image_prompt if family.media_family else None

    def new_reader(self, raw: RawInput) -> MediaReader:
        """Return a reader of files. The items that share one also share its limits on time."""
        return MediaReader(self._prompts.decoder, self._prompts.settings, raw.has_ended)

    def build(
        self,
        item: Item,
        *,
        is_query: bool,
        prompt: str | None,
        params: SamplingParams,
        context_length: int,
        raw: RawInput,
        files: MediaReader,
    ) -> Iterator[Prompt]:
        """Yield the prompt of `item`. If its only image is a document, yield one for each page, lazily.

        `context_length` is the most tokens that a prompt may have.
        """
        _check_fields(item)
        if prompt and not self._recipe.pools_prompt:
            raise InvalidRequest(
                "this model leaves its prompt out of the pooling, and so only in plain texts"
            )
        room = context_length + 1  # the builder keeps a place for an output token
        if item.messages and not self._lone_image_prompt:
            yield self._conversation(item, prompt, params, room, replace(raw, files=files))
            return
        if item.messages:
            item = self._without_roles(item, room)
        if not item.images:
            yield self._plain_text(item.text, prompt, is_query)
            return
        self._check_content([item], room, raw)
        yield from self._media_prompts.by_page(
            self._written(item, prompt),
            _attachments(item),
            paged=0 if len(item.images) == 1 else None,
            params=params,
            context_length=room,
            files=files,
        )

    def build_pair(
        self,
        query: Item,
        document: Item,
        *,
        prompt: str | None,
        params: SamplingParams,
        context_length: int,
        raw: RawInput,
        files: MediaReader,
    ) -> Iterator[Prompt]:
        """As `build`, for a reranker that reads a query and a document together. One of them has images."""
        template = self._pair_template
        items = [query, document]
        is_plain = all(item == Item(text=item.text, images=item.images) for item in items)
        if not is_plain:
            raise InvalidRequest(
                "this model reads a query and a document together, and neither as `messages`"
            )
        room = context_length + 1
        self._check_content(items, room, raw)
        if template is None:
            raise InvalidRequest(
                "a pair with images needs a chat template that writes the messages of `query` and "
                "`document`; set `chat_template`"
            )
        images = _attachments(query) + _attachments(document)
        first_of_document = len(query.images)
        if _writes_document_first(template):
            images = _attachments(document) + _attachments(query)
            first_of_document = 0
        yield from self._media_prompts.by_page(
            template.pair(_parts(query), _parts(document), prompt),
            images,
            paged=first_of_document if len(document.images) == 1 else None,
            params=params,
            context_length=room,
            files=files,
        )

    # A text with images.

    def _check_content(self, items: list[Item], room: int, raw: RawInput) -> None:
        limits = self._prompts.limits
        num_images = sum(len(item.images) for item in items)
        limits.check_media_counts({"image": num_images}, raw.closed_inputs)
        limits.check_text("".join(item.text for item in items), room)

    def _written(self, item: Item, prompt: str | None) -> str:
        """Return the text of the item's prompt, with a placeholder for each image."""
        if self._lone_image_prompt:
            if item.text or self._is_from_request(prompt):
                raise InvalidRequest(
                    "this model embeds a text or an image, and not both together; send each as an input of "
                    "its own, and no `prompt` with an image"
                )
            if len(item.images) > 1:
                raise InvalidRequest(
                    "this model embeds one image at a time; send each as an input of its own"
                )
            return self._lone_image_prompt
        if self._template:
            return self._template.text(_parts(item), prompt)
        return self._media_prompts.written(RawInput((prompt or "") + item.text, item.images))

    @property
    def _media_prompts(self) -> "MediaPromptBuilder":
        assert self._family.media_family  # the limits of any other refuse an image
        return cast("MediaPromptBuilder", self._prompts)

    def _is_from_request(self, prompt: str | None) -> bool:
        """Return whether the client wrote `prompt`. The checkpoint's own applies only where it can."""
        return bool(prompt) and prompt not in self._recipe.prompts.values()

    # Messages.

    def _conversation(
        self, item: Item, prompt: str | None, params: SamplingParams, room: int, raw: RawInput
    ) -> Prompt:
        """Return the one prompt of a conversation, in which a document stands for all its pages."""
        variables = dict(self._template.variables) if self._template else {}
        opens_reply = variables.pop("add_generation_prompt", False)
        if item.add_generation_prompt is not None:
            opens_reply = item.add_generation_prompt
        params = msgspec.structs.replace(
            params,
            add_generation_prompt=opens_reply,
            chat_template_kwargs=variables | item.chat_template_kwargs,
        )
        messages = bytes(item.messages)
        if prompt:
            messages = self._with_instruction(messages, prompt, room)
        (child,) = self._prompts.build(replace(raw, images=(), messages=messages), params, room)
        return child.prompt

    def _with_instruction(self, messages: bytes, prompt: str, room: int) -> bytes:
        """Put `prompt` before `messages` as a system turn, unless they have their own."""
        if not self._template:
            raise InvalidRequest(
                f"`messages` cannot follow the prompt {prompt!r:.100}; send text, or set `prompt` to an "
                "empty string"
            )
        if any(message.role == "system" for message in self._read(messages, room)):
            if self._is_from_request(prompt):
                raise InvalidRequest("give only one of `prompt` and a system message")
            return messages
        turns = msgspec.json.decode(messages, type=list[msgspec.Raw])
        return msgspec.json.encode([{"role": "system", "content": prompt}, *turns])

    def _read(self, messages: bytes, room: int) -> list[ChatMessage]:
        return read_messages(messages, self._prompts.settings, room)

    def _without_roles(self, item: Item, room: int) -> Item:
        """Return what is in the item's one message, for a model that has no use for a chat template."""
        messages = self._read(bytes(item.messages), room)
        if [message.role for message in messages] != ["user"]:
            raise InvalidRequest("this model reads no conversation; send one user message")
        if item.add_generation_prompt or item.chat_template_kwargs:
            raise InvalidRequest(
                "with no chat template, this model takes no `add_generation_prompt` or `chat_template_kwargs`"
            )
        attachments = attachments_in(messages)
        for attachment in attachments:
            if attachment.modality != "image":
                raise InvalidRequest(f"this model takes no `{attachment.modality}` input")
        text = "\n".join(filter(None, texts_in(messages)))
        return Item(text=text, images=[attachment.payload for attachment in attachments])

    def _plain_text(self, text: str, prompt: str | None, is_query: bool) -> Prompt:
        written = self._family.pooling_text((prompt or "") + text, is_query)
        token_ids = self._prompts.tokenizer.encode(written, add_special_tokens=True)
        self._prompts.limits.check_token_ids(token_ids)
        return self._prompts.of_tokens(self._family.pooling_tokens(token_ids))


def _check_fields(item: Item) -> None:
    if item.messages and (item.text or item.images):
        raise InvalidRequest("`messages` is the whole input: send no `text` or `images` beside it")
    if not item.messages and (item.add_generation_prompt is not None or item.chat_template_kwargs):
        raise InvalidRequest("`add_generation_prompt` and `chat_template_kwargs` need `messages`")


def _writes_document_first(template: PoolingTemplate) -> bool:
    before_query, _, _ = template.pair("Despina asks", "Despina finds", prompt=None).partition("Despina asks")
    return "Despina finds" in before_query


def _attachments(item: Item) -> list[Attachment]:
    return [Attachment("image", image) for image in item.images]


def _parts(item: Item) -> list[Part]:
    """Return the content of a turn: the item's images, and then its text."""
    parts: list[Part] = [*_attachments(item)]
    if item.text:
        parts.append(item.text)
    return parts
