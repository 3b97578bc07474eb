"""Whisper's prompts: one for each window of each clip."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from despina.engine.chat.messages import Attachment
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput, naming_item
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import AudioFamily
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.request import CacheScope, TokenFilter
from despina.engine.transcription.speech_window import SpeechWindow, TranscriptionPlan
from despina.engine.transcription.timestamps import TimestampRules
from despina.errors import InvalidRequest
from despina.multimodal.windows import Window

_START = "<|startoftranscript|>"
_CONTEXT = "<|startofprev|>"
_NO_TIMESTAMPS = "<|notimestamps|>"
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865
_MAX_WINDOW_TOKENS = 224  # Whisper's own limit. What a window has beyond them is decoded as its rest
_MAX_FIRST_TIMESTAMP = 50  # one second
_FAINT_PEAK, _RAISED_PEAK = 10 ** (-40 / 20), 10 ** (-12 / 20)  # from decibels under full scale


def _loud_enough(samples: np.ndarray) -> np.ndarray:
    """Raise a faint window to an ordinary level. Whisper's features have a fixed floor that would cut it."""
    peak = np.ptp(samples) / 2
    return (samples - samples.mean()) * np.float32(_RAISED_PEAK / peak) if 0 < peak < _FAINT_PEAK else samples


class TranscriptionPromptBuilder(PromptBuilder):
    def __init__(self, family: AudioFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        self._parse_options = partial(family.parse_options, defaults={}, error_type=InvalidRequest)
        family.default_options(settings)  # there are none to set, so any fails the load
        own = family.checkpoint.read_json("generation_config.json")
        # Stock checkpoints force English in config.json, whatever the speech.
        self._generation: dict[str, Any] = own or family.config.to_dict() | {"forced_decoder_ids": None}
        looks_multilingual = self.limits.vocab_size >= _SMALLEST_MULTILINGUAL_VOCABULARY
        self._is_multilingual = self._generation.get("is_multilingual", looks_multilingual)
        codes = LANGUAGES if self._is_multilingual else ["en"]
        known = {code: self.tokenizer.encode(f"<|{code}|>", add_special_tokens=False) for code in codes}
        self._language_ids = {code: ids[0] for code, ids in known.items() if len(ids) == 1}
        always = tuple(self._generation.get("suppress_tokens") or ())
        at_first = tuple(self._generation.get("begin_suppress_tokens") or ())
        self._filters = (TokenFilter(always + at_first), TokenFilter(always))
        # The vocabulary ends with the no-speech token, <|notimestamps|> and the timestamps.
        first = self.tokenizer.token_id(_NO_TIMESTAMPS) + 1
        latest = self._generation.get("max_initial_timestamp_index")
        self._rules = TimestampRules(
            family.config.eos_token_id, first, _MAX_FIRST_TIMESTAMP if latest is None else latest
        )

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        if not (items := raw.attachments):
            raise InvalidRequest("this model transcribes speech: send `audio`")
        if cause := raw.closed_inputs.get("audio"):  # which a video's sound needs too
            raise InvalidRequest(cause)
        self._parse_options(params.mm_processor_kwargs)
        token_ids, plan = self._plan(raw.text, params)
        scope = scope_of(params)
        clips = []
        files = self._new_file_reader(raw)
        numbers = [number for group in raw.media.values() for number in range(len(group))]
        for item, number in zip(items, numbers, strict=True):  # all of them, before any output starts
            with naming_item(item, number):
                clips.append(files.read(item.payload))
                files.call("check_audio", clips[-1], self.settings.max_audio_seconds)
        has_speech = False
        rules = self._rules if plan.is_timed else None
        # A timed window is judged whole, and timestamps do not count, so the request cannot limit it.
        own_max_tokens = _MAX_WINDOW_TOKENS if plan.is_timed else 0
        rate = self._family.sample_rate
        for index, clip in enumerate(clips):
            earlier = plan.seconds
            for start, samples, sounds in self._windows(items[index], numbers[index], clip, files):
                files.check_wanted()
                window = SpeechWindow(plan, index, start, len(samples) / rate, sounds)
                plan.seconds = earlier + start + window.seconds
                if len(sounds):
                    window = window.with_lead(self._family.max_samples / rate) if plan.is_timed else window
                    lead = round((start - window.start) * rate)
                    placed = self._placed(np.pad(_loud_enough(samples), (lead, 0)), scope)
                    has_speech = True
                    prompt = self._family.assemble(token_ids, [placed])
                    yield ChildPrompt(
                        prompt,
                        filters=self._filters,
                        rule=rules,
                        own_max_tokens=own_max_tokens,
                        origin=window,
                    )
        if not has_speech:  # an output has at least one token, so make it the end token
            plan.is_timed = False
            plan.language_position = None
            prompt = self._family.assemble([plan.start_id], [self._placed(np.zeros(1, np.float32), scope)])
            end = TokenFilter((plan.end_id,), keep=True)
            yield ChildPrompt(prompt, filters=(end, end), origin=SpeechWindow(plan, 0, 0, 0, np.zeros(0)))

    def _windows(self, item: Attachment, index: int, clip: bytes, files: MediaReader) -> Iterator[Window]:
        family = self._family
        max_seconds = self.settings.max_audio_seconds
        with naming_item(item, index):
            yield from files.windows(clip, family.sample_rate, max_seconds, family.max_samples)

    def _placed(self, samples: np.ndarray, scope: CacheScope) -> PlacedMedia:
        key = self._media_key(hashlib.sha256(samples.tobytes()).digest(), scope)
        return PlacedMedia(key, 0, self._family.process(samples, {}))

    def _plan(self, text: str, params: SamplingParams) -> tuple[list[int], TranscriptionPlan]:
        """Return each window's prompt, and how the windows are decoded."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        rules = self._rules
        # These say which tokens may come, or where the output ends, which timestamps and retries would undo.
        is_constrained = params.structured_outputs or params.allowed_token_ids or params.stop_token_ids
        is_timed = not (is_constrained or params.ignore_eos or params.min_tokens or _START in text)
        plan = TranscriptionPlan(
            start_id=self.tokenizer.token_id(_START),
            end_id=rules.end_id,
            no_speech_id=rules.first_id - 2,
            first_timestamp_id=rules.first_id,
            languages={token_id: LANGUAGES[code] for code, token_id in self._language_ids.items()},
            language_position=None,
            is_timed=is_timed and rules.first_id < self.limits.vocab_size,
        )
        if _START in text:
            if params.language or params.task:
                raise InvalidRequest(
                    f"a prompt with {_START} is taken as sent, so `language` and `task` cannot be set"
                )
            return encode(text), plan
        token_ids = encode(f"{_CONTEXT} {self.tokenizer.escape(text.strip())}") if text.strip() else []
        del token_ids[1 : 1 - self._family.config.max_target_positions // 2]  # a long context keeps its end
        token_ids.append(plan.start_id)
        code, task = self._language_and_task(params)
        if self._is_multilingual:
            plan.language_position = None if code else len(token_ids)
            token_ids += [self._language_ids[code] if code else plan.start_id, *encode(f"<|{task}|>")]
        elif task != "transcribe":
            raise InvalidRequest("this model knows only English, so `task` must be transcribe")
        return token_ids + ([] if plan.is_timed else encode(_NO_TIMESTAMPS)), plan

    def _language_and_task(self, params: SamplingParams) -> tuple[str | None, str]:
        """Return the request's language and task, or else those that the checkpoint was tuned for."""
        name = self._generation.get("language")
        task = self._generation.get("task")
        if not (name or task) and self._is_multilingual:  # as in transformers, those two overrule these
            for _, token_id in self._generation.get("forced_decoder_ids") or ():
                token = self.tokenizer.decode([token_id]).strip("<|>") if token_id is not None else None
                name = token if token in self._language_ids else name
                task = token if token == "translate" else task
        name = params.language or name
        return self._language_code(name) if name else None, params.task or task or "transcribe"

    def _language_code(self, name: str) -> str:
        bare = name.lower().strip("<|> ")
        if (code := TO_LANGUAGE_CODE.get(bare, bare)) not in self._language_ids:
            raise InvalidRequest(
                f"`language` cannot be {name!r:.50}; this model knows {', '.join(self._language_ids)}"
            )
        return code
