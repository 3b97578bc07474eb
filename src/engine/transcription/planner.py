"""Turns a request's text, language and task into Whisper's control tokens, and a plan for its windows."""

from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import AudioFamily
from despina.engine.request import TokenFilter
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.engine.transcription.speech_window import TranscriptionPlan
from despina.engine.transcription.timestamps import TimestampRules
from despina.errors import InvalidRequest

_START = "<|startoftranscript|>"
_CONTEXT = "<|startofprev|>"
_NO_TIMESTAMPS = "<|notimestamps|>"
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865
_MAX_FIRST_TIMESTAMP = 50  # one second


def _generation_config(family: AudioFamily) -> dict[str, Any]:
    config = family.checkpoint.read_json("generation_config.json")
    if config:
        return config
    # Stock checkpoints force English in config.json, whatever the speech.
    return family.config.to_dict() | {"forced_decoder_ids": None}


def _allows_timestamps(text: str, params: SamplingParams) -> bool:
    """Return False if the request says which tokens may come, or where the output ends.

    Timestamps and retries would undo that.
    """
    limits_tokens = params.structured_outputs or params.allowed_token_ids
    sets_end = params.stop_token_ids or params.ignore_eos or params.min_tokens
    return not (limits_tokens or sets_end or _START in text)


class TranscriptionPlanner:
    """Knows a Whisper checkpoint's special tokens, and what its generation config says about them."""

    def __init__(self, family: AudioFamily, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._config = _generation_config(family)
        # The context, with the token that opens it, may take half of the decoder's positions.
        self._max_context_tokens = family.config.max_target_positions // 2 - 1

        looks_multilingual = vocab_size >= _SMALLEST_MULTILINGUAL_VOCABULARY
        self._is_multilingual = self._config.get("is_multilingual", looks_multilingual)
        self._language_ids = self._find_language_ids()

        always = tuple(self._config.get("suppress_tokens") or ())
        at_first = tuple(self._config.get("begin_suppress_tokens") or ())
        self.filters = (TokenFilter(always + at_first), TokenFilter(always))

        # The vocabulary ends with the no-speech token, <|notimestamps|> and the timestamps.
        no_timestamps_id = tokenizer.token_id(_NO_TIMESTAMPS)
        self._no_speech_id = no_timestamps_id - 1
        max_first_index = self._config.get("max_initial_timestamp_index")
        if max_first_index is None:
            max_first_index = _MAX_FIRST_TIMESTAMP
        self.timestamp_rules = TimestampRules(
            end_id=family.config.eos_token_id, first_id=no_timestamps_id + 1, max_first_index=max_first_index
        )
        self._has_timestamps = self.timestamp_rules.first_id < vocab_size

    def plan(self, text: str, params: SamplingParams) -> tuple[list[int], TranscriptionPlan]:
        """Return the tokens of each window's prompt, and how the windows are decoded."""
        plan = TranscriptionPlan(
            start_id=self._tokenizer.token_id(_START),
            end_id=self.timestamp_rules.end_id,
            no_speech_id=self._no_speech_id,
            first_timestamp_id=self.timestamp_rules.first_id,
            languages={token_id: LANGUAGES[code] for code, token_id in self._language_ids.items()},
            language_position=None,
            is_timed=self._has_timestamps and _allows_timestamps(text, params),
        )
        if _START in text:
            if params.language or params.task:
                raise InvalidRequest(
                    f"a prompt with {_START} is taken as sent, so `language` and `task` cannot be set"
                )
            return self._encode(text), plan

        token_ids = self._context_ids(text.strip())
        token_ids.append(plan.start_id)
        code, task = self._language_and_task(params)
        if self._is_multilingual:
            if code:
                token_ids.append(self._language_ids[code])
            else:
                plan.language_position = len(token_ids)
                token_ids.append(plan.start_id)  # it holds the place of the language that is detected
            token_ids += self._encode(f"<|{task}|>")
        elif task != "transcribe":
            raise InvalidRequest("this model knows only English, so `task` must be transcribe")
        if not plan.is_timed:
            token_ids += self._encode(_NO_TIMESTAMPS)
        return token_ids, plan

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _find_language_ids(self) -> dict[str, int]:
        """Return the token of each language that the checkpoint knows, by the language's code."""
        codes = LANGUAGES if self._is_multilingual else ["en"]
        language_ids = {}
        for code in codes:
            token_ids = self._encode(f"<|{code}|>")
            if len(token_ids) == 1:
                language_ids[code] = token_ids[0]
        return language_ids

    def _context_ids(self, context: str) -> list[int]:
        """Return the tokens of the text that came before the speech. A long one keeps its end."""
        if not context:
            return []
        escaped = self._tokenizer.escape(context)
        token_ids = self._encode(f"{_CONTEXT} {escaped}")
        del token_ids[1 : -self._max_context_tokens]
        return token_ids

    def _language_and_task(self, params: SamplingParams) -> tuple[str | None, str]:
        """Return the request's language code and task, or else those that the checkpoint was tuned for."""
        tuned_language, tuned_task = self._tuned_language_and_task()
        language = params.language or tuned_language
        task = params.task or tuned_task or "transcribe"
        if not language:
            return None, task
        return self._language_code(language), task

    def _tuned_language_and_task(self) -> tuple[str | None, str | None]:
        language = self._config.get("language")
        task = self._config.get("task")
        # As in transformers, either of those two keys overrules the forced tokens.
        if language or task or not self._is_multilingual:
            return language, task
        for _, token_id in self._config.get("forced_decoder_ids") or ():
            if token_id is None:
                continue
            token = self._tokenizer.decode([token_id]).strip("<|>")
            if token in self._language_ids:
                language = token
            elif token == "translate":
                task = token
        return language, task

    def _language_code(self, name: str) -> str:
        """Return the code of a language that is given by its name, its code or its token."""
        bare = name.lower().strip("<|> ")
        code = TO_LANGUAGE_CODE.get(bare, bare)
        if code not in self._language_ids:
            known = ", ".join(self._language_ids)
            raise InvalidRequest(f"`language` cannot be {name!r:.50}; this model knows {known}")
        return code
