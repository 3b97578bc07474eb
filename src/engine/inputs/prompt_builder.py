"""Builds a prompt's tokens from a request's text, messages or token ids."""

import logging
import os
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from despina.engine.chat.message_reader import read_messages
from despina.engine.chat.messages import Attachment, ChatMessage, attachments_in, texts_in
from despina.engine.chat.options import refuse_chat_options
from despina.engine.chat.renderer import ChatRenderer
from despina.engine.chat.template import ChatTemplate
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import SharedHeads, private_key, scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.media_decoder import MediaDecoder, MediaReader
from despina.engine.inputs.prompt_limits import NO_VOCABULARY, PromptLimits, check_length
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.relay import Relay
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.family_summary import PromptFamily
from despina.engine.request import CacheScope, Prompt
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import DespinaError, EngineError, InvalidRequest, describe
from despina.multimodal.files import is_url

logger = logging.getLogger(__name__)

_URL_IN_JSON = re.compile(rb'"\s{0,64}http', re.IGNORECASE)
_TAIL_TOKENS = 32  # at a prompt's end, which show whether it has opened a thought


class PromptBuilder:
    """Builds prompts for a text-only model. Subclasses add media."""

    def __init__(self, family: PromptFamily, settings: Settings) -> None:
        self.settings = settings
        self.tokenize = family.tokenize
        self.transcribes = family.transcribes

        source = family.load_tokenizer()
        placeholders = []
        if family.media_family and family.media_family.video:
            placeholders.append(family.media_family.video.placeholder)
        self.tokenizer = Tokenizer(source, placeholders)
        if not self.tokenizer.has_vocabulary:
            logger.warning(NO_VOCABULARY)
        self.special_tokens: dict[str, Any] = source.special_tokens_map
        self.template = ChatTemplate(
            family,
            source,
            self.tokenizer,
            override=settings.chat_template,
            content_format=settings.chat_template_content_format,
        )
        self._renderer = ChatRenderer(self.template, source, self.tokenizer, settings)
        self._heads = SharedHeads(self._chat_tokens)
        self._saves_states = family.is_recurrent

        self.limits = PromptLimits(family, settings, self.tokenizer)
        self.takes_media = any(self.limits.media.values())
        self.decoder = MediaDecoder(list(self.limits.media), settings.max_image_pixels)
        # As in vLLM, with both of these off nothing is reused, the encoder's results included.
        self._reuses_media = settings.mm_processor_cache_gb > 0 or settings.enable_prefix_caching

    def build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        """Check `raw` and yield its child prompts. The work is done lazily, as they are read."""
        try:
            self.limits.check_params(params)
            if raw.messages:
                yield self._from_messages(raw, params, context_length)
                return
            refuse_chat_options(params.chat_options)
            if raw.token_ids:
                yield self._from_token_ids(raw, context_length)
                return
            self._check_text_and_media(raw, context_length)
            if params.add_special_tokens is False:
                yield self._from_bare_text(raw)
            else:
                yield from self._build(raw, params, context_length)
        except DespinaError:
            raise
        except Exception as error:
            # Its message may quote the input, so only the client sees that.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("Building a prompt failed with %s:\n%s", type(error).__name__, frames)
            raise EngineError(describe(error)) from error

    def relayed(self, child: ChildPrompt, relay: Relay, params: SamplingParams) -> ChildPrompt:
        """Return `child` with the grammar and the rule that `relay` asks for."""
        if relay.earlier_output:
            self.limits.check_token_ids(relay.earlier_output)
        if not relay.shapes_reply:
            return child
        tail = "".join(map(self.tokenizer.token_text, child.prompt.token_ids[-_TAIL_TOKENS:]))
        options = params.chat_options._replace(thinking_token_budget=relay.thinking_token_budget)
        chat = self._renderer.constrain(tail, options, relay.structural_tag, relay.may_think)
        return replace(child, rule=chat.budget, reply_grammar=chat.grammar)

    def is_transcription(self, raw: RawInput, params: SamplingParams) -> bool:
        """Return whether the child prompts of `raw` are the windows of a recording."""
        return self.transcribes

    def may_fetch(self, raw: RawInput) -> bool:
        """Return whether `raw` may wait on the network, and so should not hold a worker that others need."""
        if not self.settings.allowed_media_domains:
            return False
        if any(is_url(item.payload) for item in raw.attachments):
            return True
        return bool(_URL_IN_JSON.search(raw.messages))

    def _check_text_and_media(self, raw: RawInput, context_length: int) -> None:
        counts = {modality: len(items) for modality, items in raw.media.items()}
        self.limits.check_media_counts(counts, raw.closed_inputs)
        if not (raw.text or raw.has_media):
            raise InvalidRequest("the prompt is empty: send `text_input`, media or `messages`")
        self.limits.check_text(raw.text, context_length)

    def _from_token_ids(self, raw: RawInput, context_length: int) -> ChildPrompt:
        if raw.text or raw.has_media:
            raise InvalidRequest("`prompt_token_ids` is the whole prompt: send no `text_input` or media")
        if self.transcribes:
            raise InvalidRequest("this model transcribes speech: send `audio`, not `prompt_token_ids`")
        check_length(len(raw.token_ids), context_length)
        prompt = self.of_tokens(list(raw.token_ids))
        return ChildPrompt(prompt, as_sent=True)

    def _from_bare_text(self, raw: RawInput) -> ChildPrompt:
        if raw.has_media or self.transcribes:
            raise InvalidRequest("`add_special_tokens` cannot be false for a prompt with media")
        token_ids = self.tokenizer.encode(raw.text, add_special_tokens=False)
        return ChildPrompt(self.of_tokens(token_ids), as_sent=True)

    def _from_messages(self, raw: RawInput, params: SamplingParams, context_length: int) -> ChildPrompt:
        messages = self._checked_messages(raw, context_length)
        options = params.chat_options
        chat = self._renderer.render(messages, options)
        items = attachments_in(messages)
        prompt = self._chat_prompt(raw, chat.text, items, params, context_length)
        scope = scope_of(params)
        if scope.user or self._saves_states:
            # Only the tokens before the first user turn are shared with other users. A state is saved there.
            head = self._renderer.render_head(messages, options)
            adds_tokens = bool(params.add_special_tokens)
            num_shared = self._heads.count_shared(prompt.token_ids, head, adds_tokens, scope)
            prompt = replace(prompt, num_shared_tokens=num_shared)
        return ChildPrompt(prompt, rule=chat.budget, reply=chat.reply, reply_grammar=chat.grammar)

    def _checked_messages(self, raw: RawInput, context_length: int) -> list[ChatMessage]:
        if raw.text or raw.has_media or raw.token_ids:
            raise InvalidRequest("`messages` is the whole prompt: send no `text_input`, media or token ids")
        if self.transcribes:
            raise InvalidRequest("this model transcribes speech: send `audio`, not `messages`")
        messages = read_messages(raw.messages, self.settings, context_length)
        counts = dict.fromkeys(raw.media, 0)
        for item in attachments_in(messages):
            counts[item.modality] += 1
        self.limits.check_media_counts(counts, raw.closed_inputs)
        all_text = "".join(texts_in(messages))
        self.limits.check_vocabulary(all_text)
        self.limits.check_long_text(all_text, context_length)
        return messages

    # Subclasses override the next four methods.

    def of_tokens(self, token_ids: list[int]) -> Prompt:
        """Return the prompt that is `token_ids`, with no media."""
        return Prompt(token_ids)

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        """Yield the prompts of an input that is a text and media."""
        token_ids = self.tokenize(raw.text, self.tokenizer)
        yield ChildPrompt(Prompt(token_ids), as_sent=True)

    def _chat_prompt(
        self, raw: RawInput, text: str, items: list[Attachment], params: SamplingParams, context_length: int
    ) -> Prompt:
        """Return the prompt of a rendered conversation, whose `text` has a placeholder for each item."""
        return Prompt(self._chat_tokens(text, bool(params.add_special_tokens)))

    def _chat_tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        # As in transformers, a text model's template writes every special token, BOS included.
        return self.tokenizer.encode(text, add_special_tokens)

    # Subclasses call these two.

    def _new_file_reader(self, raw: RawInput) -> MediaReader:
        return raw.files or MediaReader(self.decoder, self.settings, raw.has_ended)

    def _media_key(self, content_hash: bytes, scope: CacheScope) -> bytes:
        """Return the key by which every cache knows a media item: the processor, encoder and prefix cache."""
        if not self._reuses_media:
            return os.urandom(32)
        return private_key(content_hash, scope)
