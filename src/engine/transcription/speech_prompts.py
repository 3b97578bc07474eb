"""The prompts of a language model that hears: those of any chat, and one for each window of a transcript."""

import hashlib
from collections.abc import Iterator

import numpy as np

from despina.engine.chat.messages import Attachment, ChatMessage, Part
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.media_prompt import MediaPromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.models.transcriber import TranscriptForm, transcriber_of
from despina.engine.request import CacheScope, Prompt, TokenFilter
from despina.engine.transcription.clips import read_clips
from despina.engine.transcription.plain_transcript import WindowMarks
from despina.errors import InvalidRequest

_WINDOW_SECONDS = 30
_LEAST_SECONDS = 0.1  # a shorter window is padded, since a feature extractor needs a few frames
_MAX_WINDOW_TOKENS = 1024  # far more than anyone says in a window, so only a loop gets there


class SpeechPromptBuilder(MediaPromptBuilder):
    """Builds prompts for a model that both answers questions about clips and transcribes them."""

    def __init__(self, family: MediaFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        transcriber = transcriber_of(family)
        assert transcriber is not None
        self._transcriber = transcriber
        self._end_id = self.tokenizer.token_id(self.special_tokens["eos_token"])

    def is_transcription(self, raw: RawInput, params: SamplingParams) -> bool:
        """Return whether `raw` is clips alone, with no question about them."""
        has_other_input = raw.images or raw.videos or raw.messages or raw.token_ids
        if has_other_input or not raw.audio or self._has_placeholder(raw):
            return False
        return self._transcriber.takes_context or not raw.text

    def build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        if (params.language or params.task) and not self.is_transcription(raw, params):
            raise InvalidRequest(
                "`language` and `task` are for a transcript: send them with `audio` alone, "
                "since this model takes a text beside that as a question"
            )
        yield from super().build(raw, params, context_length)

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        if self.is_transcription(raw, params):
            return self._windows(raw, params)
        return super()._build(raw, params, context_length)

    def _windows(self, raw: RawInput, params: SamplingParams) -> Iterator[ChildPrompt]:
        """Yield a prompt for each window that has sound."""
        if params.prompt_logprobs is not None:
            raise InvalidRequest("a transcript has a prompt for each window, and so no `prompt_logprobs`")
        self._check_adapter(raw.attachments, params)
        self._transcriber.parse_options(params.mm_processor_kwargs, defaults={}, error_type=InvalidRequest)
        form = self._transcriber.transcript_form(raw.text, params.language, params.task == "translate")
        text_ids = self.tokenize(self._text_of(form), self.tokenizer)
        header_end_id = self.tokenizer.token_id(form.header_end) if form.header_end else None
        marks = WindowMarks(self._end_id, header_end_id)
        rate = self._transcriber.sample_rate
        max_samples = min(_WINDOW_SECONDS * rate, self._transcriber.max_samples)

        has_speech = False
        for clip in read_clips(raw, self._new_file_reader(raw), self.settings):
            for window in clip.windows(rate, max_samples):
                if len(window.sounds):
                    has_speech = True
                    prompt = self._window_prompt(text_ids, window.samples, scope_of(params))
                    yield ChildPrompt(prompt, own_max_tokens=_MAX_WINDOW_TOKENS, origin=marks)
        if not has_speech:  # an output needs a token, so this forces the end token
            only_end = TokenFilter((self._end_id,), keep=True)
            yield ChildPrompt(Prompt([self._end_id]), filters=(only_end, only_end), origin=marks)

    def _text_of(self, form: TranscriptForm) -> str:
        parts: list[Part] = [Attachment("audio", b"")]
        if form.instruction:
            parts.append(form.instruction)
        messages = [ChatMessage("user", parts)]
        if form.system:
            messages.insert(0, ChatMessage("system", form.system))
        return self._trimmed(self.template.render(messages)) + form.reply_start

    def _window_prompt(self, text_ids: list[int], samples: np.ndarray, scope: CacheScope) -> Prompt:
        num_missing = round(_LEAST_SECONDS * self._transcriber.sample_rate) - len(samples)
        samples = np.pad(samples, (0, max(num_missing, 0)))
        media = self._transcriber.process(samples, {})
        key = self._media_key(hashlib.sha256(samples.tobytes()).digest(), scope)
        start = text_ids.index(self.tokenizer.token_id(self._transcriber.placeholder))
        token_ids = [*text_ids[:start], *media.token_ids, *text_ids[start + 1 :]]
        return self._family.assemble(token_ids, [PlacedMedia(key, start, media)])
