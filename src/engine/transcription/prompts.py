"""Whisper's prompts: one for each window of each clip."""

import hashlib
from collections.abc import Iterator

import numpy as np

from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import AudioFamily
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.request import CacheScope, Prompt, TokenFilter
from despina.engine.transcription.clips import read_clips
from despina.engine.transcription.planner import TranscriptionPlanner
from despina.engine.transcription.speech_window import SpeechWindow, TranscriptionPlan
from despina.errors import InvalidRequest

_MAX_WINDOW_TOKENS = 224  # Whisper's own limit. What a window has beyond them is decoded as its rest
_FAINT_PEAK = 10 ** (-40 / 20)  # 40 decibels under full scale
_RAISED_PEAK = 10 ** (-12 / 20)


def _loud_enough(samples: np.ndarray) -> np.ndarray:
    """Raise a faint window to an ordinary level. Whisper's features have a fixed floor that would cut it."""
    peak = np.ptp(samples) / 2
    if not 0 < peak < _FAINT_PEAK:
        return samples
    gain = np.float32(_RAISED_PEAK / peak)
    return (samples - samples.mean()) * gain


class TranscriptionPromptBuilder(PromptBuilder):
    """Builds a child prompt for each window that has sound. Its `origin` is the `SpeechWindow`."""

    def __init__(self, family: AudioFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        family.default_options(settings)  # there are none to set, so any fails the load
        self._planner = TranscriptionPlanner(family, self.tokenizer, self.limits.vocab_size)

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        if not raw.has_media:
            raise InvalidRequest("this model transcribes speech: send `audio`")
        cause = raw.closed_inputs.get("audio")  # which a video's sound needs too
        if cause:
            raise InvalidRequest(cause)
        self._family.parse_options(params.mm_processor_kwargs, defaults={}, error_type=InvalidRequest)
        token_ids, plan = self._planner.plan(raw.text, params)
        scope = scope_of(params)
        files = self._new_file_reader(raw)
        clips = read_clips(raw, files, self.settings)

        has_speech = False
        for clip_index, clip in enumerate(clips):
            earlier_seconds = plan.seconds
            for start, samples, sounds in clip.windows(self._family.sample_rate, self._family.max_samples):
                seconds = len(samples) / self._family.sample_rate
                plan.seconds = earlier_seconds + start + seconds
                if len(sounds):
                    has_speech = True
                    window = SpeechWindow(plan, clip_index, start, seconds, sounds)
                    yield self._window_prompt(token_ids, window, samples, scope)
        if not has_speech:
            yield self._silent_prompt(plan, scope)

    def _window_prompt(
        self, token_ids: list[int], window: SpeechWindow, samples: np.ndarray, scope: CacheScope
    ) -> ChildPrompt:
        samples = _loud_enough(samples)
        filters = self._planner.filters
        if not window.plan.is_timed:
            prompt = self._assemble(token_ids, samples, scope)
            return ChildPrompt(prompt, filters=filters, origin=window)

        rate = self._family.sample_rate
        led_window = window.with_lead(max_seconds=self._family.max_samples / rate)
        num_lead_samples = round((window.start - led_window.start) * rate)
        samples = np.pad(samples, (num_lead_samples, 0))
        return ChildPrompt(
            self._assemble(token_ids, samples, scope),
            filters=filters,
            rule=self._planner.timestamp_rules,
            # A timed window is judged whole, and timestamps do not count, so the request cannot limit it.
            own_max_tokens=_MAX_WINDOW_TOKENS,
            origin=led_window,
        )

    def _silent_prompt(self, plan: TranscriptionPlan, scope: CacheScope) -> ChildPrompt:
        """Return the prompt for clips with no sound. An output needs a token, so it forces the end token."""
        plan.is_timed = False
        plan.language_position = None
        silence = np.zeros(1, np.float32)
        prompt = self._assemble([plan.start_id], silence, scope)
        only_end = TokenFilter((plan.end_id,), keep=True)
        window = SpeechWindow(plan, clip=0, start=0, seconds=0, sounds=np.zeros(0))
        return ChildPrompt(prompt, filters=(only_end, only_end), origin=window)

    def _assemble(self, token_ids: list[int], samples: np.ndarray, scope: CacheScope) -> Prompt:
        content_hash = hashlib.sha256(samples.tobytes()).digest()
        key = self._media_key(content_hash, scope)
        placed = PlacedMedia(key, 0, self._family.process(samples, {}))
        return self._family.assemble(token_ids, [placed])
