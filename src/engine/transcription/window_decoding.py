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
    no_speech_prob: float = 0.0  # if the token is among the likeliest

    def add_prompt(self, result: PromptResult) -> None:
        plan = self.window.plan
        prompt_ids = self.request.prompt.token_ids
        for ranked in result.logprobs[prompt_ids.index(plan.start_id) :][:1]:
            self.no_speech_prob = sum(
                math.exp(one.logprob) for one in ranked if one.token_id == plan.no_speech_id
            )

    def _text_of(self, tokens: list[NewToken]) -> str:
        return self.tokenizer.decode(
            [one.token_id for one in tokens if one.token_id < self.window.plan.end_id]
        )

    @cached_property
    def compression_ratio(self) -> float:
        data = self._text_of(self.tokens).strip().encode()
        return len(data) / len(zlib.compress(data))

    @cached_property
    def avg_logprob(self) -> float:
        # The first timestamp is forced, and would be scored against <|notimestamps|>.
        scored = self.tokens[self.window.plan.is_timed :]
        return sum(token.logprobs[0].logprob for token in scored if token.logprobs) / len(self.tokens)

    @property
    def loops(self) -> bool:
        return (
            self.compression_ratio > _MAX_COMPRESSION_RATIO or self.tokens[-1].finish_reason == "repetition"
        )

    @property
    def is_unlikely(self) -> bool:
        return self.avg_logprob < _MIN_AVG_LOGPROB

    @property
    def may_be_no_speech(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH_PROB

    def split(self) -> tuple[list[TimedTokens], TimedTokens | None]:
        """Return the closed segments, and one that is left open. That says that speech goes on."""
        plan = self.window.plan
        seconds = self.window.seconds
        has_end = self.tokens[-1].token_id == plan.end_id and self.tokens[-1].finish_reason == "stop"
        tokens = self.tokens[: len(self.tokens) - has_end]
        if not plan.is_timed:
            return [], TimedTokens(0, seconds, tokens)
        closed = list[TimedTokens]()
        text = list[NewToken]()
        start = 0.0
        is_open = True
        for token in tokens:
            if token.token_id < plan.first_timestamp_id:
                text.append(token)
                continue
            time = min((token.token_id - plan.first_timestamp_id) * _SECONDS_PER_TIMESTAMP, seconds)
            closed += [TimedTokens(start, time, text)] if text else []
            start = time
            is_open = not text
            text = []
        return closed, TimedTokens(start, seconds, text) if is_open or not has_end else None
