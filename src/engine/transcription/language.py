"""Chooses the language of each window of a recording, from what Whisper hears in it and in its neighbours."""

import math
from collections import defaultdict
from typing import NamedTuple

from despina.engine.request import RankedToken
from despina.engine.transcription.speech_window import SpeechWindow

_SURE = 0.7  # one window with this confidence changes the language
_LIKELY = 0.5  # and so do two in a row with this one
# A window that is shorter, or less likely to hold speech, gives no confidence at all.
_MIN_SECONDS = 3.0
_MIN_SPEECH_PROB = 0.4
_LOOK_AHEAD = 3  # further windows that are heard if a clip's first one is in doubt


class LanguageGuess(NamedTuple):
    """The language that Whisper hears in one window. A language is known by its token."""

    best: int
    probabilities: dict[int, float]  # of the likeliest languages
    confidence: float  # the best one's share of those, or 0 if the window cannot tell

    @classmethod
    def of(cls, ranked: list[RankedToken], window: SpeechWindow) -> "LanguageGuess":
        """Read the logprobs that follow the start token. The likeliest language is the first."""
        probabilities = {}
        for token in ranked:
            if token.token_id in window.plan.languages:
                probabilities[token.token_id] = math.exp(token.logprob)
        best = ranked[0].token_id
        speech_prob = sum(probabilities.values())
        confidence = 0.0
        if speech_prob >= _MIN_SPEECH_PROB and window.sound_end >= _MIN_SECONDS:
            confidence = probabilities[best] / speech_prob
        return cls(best, probabilities, confidence)

    @property
    def is_sure(self) -> bool:
        return self.confidence >= _SURE


def choose_language(guesses: list[LanguageGuess | None], current: int | None) -> int | None:
    """Return the language for the first of a clip's remaining windows, or None if it cannot be told yet.

    `guesses` has one for each of those windows, or None where it is still to come. `current` is the language
    of the window before, or None at the clip's start.
    """
    own = guesses[0]
    if own is None:
        return None
    if own.is_sure:
        return own.best
    if current is None:
        return _first_language(guesses[: 1 + _LOOK_AHEAD])

    # A window that is in doubt changes the language only if the next one agrees.
    is_last = len(guesses) == 1
    if own.best == current or own.confidence < _LIKELY or is_last:
        return current
    following = guesses[1]
    if following is None:
        return None
    if following.best == own.best and following.confidence >= _LIKELY:
        return own.best
    return current


def _first_language(guesses: list[LanguageGuess | None]) -> int | None:
    """Return the language of the first window that is sure, or else the likeliest over all of them."""
    votes: defaultdict[int, float] = defaultdict(float)
    for guess in guesses:
        if guess is None:
            return None
        if guess.is_sure:
            return guess.best
        for language, probability in guess.probabilities.items():
            votes[language] += probability
    return max(votes, key=lambda language: votes[language])
