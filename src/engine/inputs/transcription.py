"""Whisper's prompts: one for each window of each clip, after one that detects the clip's language."""

import hashlib
from collections.abc import Iterator
from functools import partial

import numpy as np
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from despina.engine.config.settings import Settings
from despina.engine.inputs.chat_messages import Attachment
from despina.engine.inputs.prompt import ChildPrompt, PromptBuilder, RawInput, naming_item
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import AudioFamily, PlacedMedia
from despina.engine.scheduler.request import TokenFilter
from despina.errors import InvalidRequest

_START, _CONTEXT, _NO_TIMESTAMPS = "<|startoftranscript|>", "<|startofprev|>", "<|notimestamps|>"
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865


class TranscriptionPromptBuilder(PromptBuilder):
    def __init__(self, family: AudioFamily, settings: Settings) -> None:
        super().__init__(family, settings)
        self._family = family
        self._parse_options = partial(family.parse_options, defaults={}, error_type=InvalidRequest)
        family.default_options(settings)  # there are none to set, so any fails the load
        self._generation = family.checkpoint.read_json("generation_config.json") or family.config.to_dict()
        looks_multilingual = self._vocab_size >= _SMALLEST_MULTILINGUAL_VOCABULARY
        self._is_multilingual = self._generation.get("is_multilingual", looks_multilingual)
        codes = LANGUAGES if self._is_multilingual else ["en"]
        known = {code: self.tokenizer.encode(f"<|{code}|>", add_special_tokens=False) for code in codes}
        self._language_ids = {code: ids[0] for code, ids in known.items() if len(ids) == 1}
        always = tuple(self._generation.get("suppress_tokens") or ())
        at_first = tuple(self._generation.get("begin_suppress_tokens") or ())
        self._filters = (TokenFilter(always + at_first), TokenFilter(always))

    def _build(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterator[ChildPrompt]:
        if not raw.audio:
            raise InvalidRequest("this model transcribes speech: send `audio`")
        self._parse_options(params.mm_processor_kwargs)
        head, language, tail = self._control_tokens(raw.text, params)
        clips, items, files = [], raw.attachments, self._new_file_reader(raw)
        for index, item in enumerate(items):  # all of them, before any output starts
            with naming_item(item, index):
                clips.append(files.read(item.payload))
                self.decoder.call("check_audio", clips[-1], self.settings.max_audio_seconds)
        has_speech, start = False, self.tokenizer.token_id(_START)
        token_ids = [*head, *([start] if language is None else language), *tail]
        position = len(head) if language is None else None  # of the detected language's token
        for index, clip in enumerate(clips):
            needs_language = language is None
            for samples in self._windows(items[index], index, clip):
                files.check_wanted()
                if not len(samples):  # silence
                    continue
                has_speech, prompt_of = True, partial(self._family.assemble, placed=[self._placed(samples)])
                if needs_language:
                    needs_language = False
                    languages = TokenFilter(tuple(self._language_ids.values()), keep=True)
                    yield ChildPrompt(prompt_of([start]), filters=(languages, None), detects_language=True)
                yield ChildPrompt(prompt_of(token_ids), filters=self._filters, language_position=position)
        if not has_speech:  # an output has at least one token, so make it the end token
            silence = [self._placed(np.zeros(1, np.float32))]
            end = TokenFilter((self._family.config.eos_token_id,), keep=True)
            yield ChildPrompt(self._family.assemble([start], silence), filters=(end, end))

    def _windows(self, item: Attachment, index: int, clip: bytes) -> Iterator[np.ndarray]:
        family, max_seconds = self._family, self.settings.max_audio_seconds
        with naming_item(item, index):
            yield from self.decoder.windows(clip, family.sample_rate, max_seconds, family.max_samples)

    def _placed(self, samples: np.ndarray) -> PlacedMedia:
        key = self._media_key(hashlib.sha256(samples.tobytes()).digest())
        return PlacedMedia(key, 0, self._family.process(samples, {}))

    def _control_tokens(
        self, text: str, params: SamplingParams
    ) -> tuple[list[int], list[int] | None, list[int]]:
        """Return the tokens before the language, the language's own (None to detect it), and those after."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        if _START in text:
            if params.language or params.task:
                raise InvalidRequest(
                    f"a prompt with {_START} is taken as sent, so `language` and `task` cannot be set"
                )
            return encode(text), [], []
        context = encode(f"{_CONTEXT} {self.tokenizer.escape(text.strip())}") if text.strip() else []
        if (count := len(context)) > (limit := self._family.config.max_target_positions // 2):
            raise InvalidRequest(f"the context in `text_input` has {count} tokens, over Whisper's {limit}")
        name = params.language or self._generation.get("language")
        task = params.task or self._generation.get("task") or "transcribe"
        code = self._language_code(name) if name else None
        if self._is_multilingual:
            language = None if code is None else [self._language_ids[code]]
            return context + encode(_START), language, encode(f"<|{task}|>{_NO_TIMESTAMPS}")
        if task != "transcribe":
            raise InvalidRequest("this model knows only English, so `task` must be transcribe")
        return context + encode(_START), [], encode(_NO_TIMESTAMPS)

    def _language_code(self, name: str) -> str:
        bare = name.lower().strip("<|> ")
        if (code := TO_LANGUAGE_CODE.get(bare, bare)) not in self._language_ids:
            raise InvalidRequest(
                f"`language` cannot be {name!r:.50}; this model knows {', '.join(self._language_ids)}"
            )
        return code
