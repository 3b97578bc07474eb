"""Judges one decoding of a Whisper window, and splits it into segments. The thresholds are OpenAI's."""

import math
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from despina.engine.request import NewToken, PromptResult, Request
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.engine.transcription.speech_window import SpeechWindow

_SECONDS_PER_TIMESTAMP = 0.02
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6


class TimedTokens(NamedTuple):
    """The tokens between two timestamps. They become one of the transcript's segments."""

    start: float  # seconds into the window
    end: float
    tokens: list[NewToken]  # without timestamps


@dataclass
class Attempt:
    """One child request that decodes a window. Its measures hold once it has all its tokens."""

    request: Request
    window: SpeechWindow
    tokenizer: Tokenizer
    tokens: list[NewToken] = field(default_factory=list)
    no_speech_prob: float = 0.0  # it stays 0 unless that token is among the likeliest

    def add_prompt(self, result: PromptResult) -> None:
        """Read the probability of no speech from the tokens that may follow the start token."""
        plan = self.window.plan
        start_position = self.request.prompt.token_ids.index(plan.start_id)
        if start_position >= len(result.logprobs):  # it is the prompt's last token
            return
        for token in result.logprobs[start_position]:
            if token.token_id == plan.no_speech_id:
                self.no_speech_prob = math.exp(token.logprob)

    @property
    def language(self) -> str | None:
        """The name of the language that the prompt names, or else of the only one that the model knows."""
        languages = self.window.plan.languages
        prompt_ids = self.request.prompt.token_ids
        names = [languages[token_id] for token_id in prompt_ids if token_id in languages]
        if not names:
            names = list(languages.values())
        return names[0] if len(names) == 1 else None

    @cached_property
    def compression_ratio(self) -> float:
        end_id = self.window.plan.end_id
        text_ids = [token.token_id for token in self.tokens if token.token_id < end_id]
        data = self.tokenizer.decode(text_ids).strip().encode()
        return len(data) / len(zlib.compress(data))

    @cached_property
    def avg_logprob(self) -> float:
        scored = self.tokens
        if self.window.plan.is_timed:
            # The first timestamp is forced, and would be scored against <|notimestamps|>.
            scored = scored[1:]
        total = sum(token.logprobs[0].logprob for token in scored if token.logprobs)
        return total / len(self.tokens)

    @property
    def has_end_token(self) -> bool:
        last = self.tokens[-1]
        return last.token_id == self.window.plan.end_id and last.finish_reason == "stop"

    @property
    def loops(self) -> bool:
        if self.compression_ratio > _MAX_COMPRESSION_RATIO:
            return True
        return self.tokens[-1].finish_reason == "repetition"

    @property
    def is_unlikely(self) -> bool:
        return self.avg_logprob < _MIN_AVG_LOGPROB

    @property
    def may_be_no_speech(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH_PROB

    def split(self) -> tuple[list[TimedTokens], TimedTokens | None]:
        """Return the segments that a timestamp closes, and the one that is left open, if any.

        An open segment, even an empty one, says that the speech goes on.
        """
        plan = self.window.plan
        seconds = self.window.seconds
        tokens = list(self.tokens)
        if self.has_end_token:
            tokens.pop()
        if not plan.is_timed:
            return [], TimedTokens(0, seconds, tokens)

        closed = []
        text: list[NewToken] = []  # since the last timestamp
        start = 0.0
        is_open = True
        for token in tokens:
            if token.token_id < plan.first_timestamp_id:
                text.append(token)
                continue
            timestamp = token.token_id - plan.first_timestamp_id
            time = min(timestamp * _SECONDS_PER_TIMESTAMP, seconds)
            if text:
                closed.append(TimedTokens(start, time, text))
            is_open = not text  # a timestamp after text closes a segment, and any other opens one
            start = time
            text = []
        if is_open or not self.has_end_token:
            return closed, TimedTokens(start, seconds, text)
        return closed, None
