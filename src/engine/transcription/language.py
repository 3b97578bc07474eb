"""Chooses the language of each window of a recording, from what Whisper hears in it and in its neighbours."""

import math
from collections import defaultdict
from typing import NamedTuple

from despina.engine.request import RankedToken
from despina.engine.transcription.speech_window import SpeechWindow

_SURE, _LIKELY = 0.7, 0.5  # one sure window changes the language, and so do two likely ones in a row
_MIN_SECONDS = 3.0  # of a window that can be either
_MIN_SPEECH_PROB = 0.4
_LOOK_AHEAD = 3  # windows that a clip's doubtful first one asks


class LanguageGuess(NamedTuple):
    best: int  # a language's token
    probabilities: dict[int, float]  # of the likeliest ones
    confidence: float

    @classmethod
    def of(cls, ranked: list[RankedToken], window: SpeechWindow) -> "LanguageGuess":
        """Read the logprobs that follow the start token. The likeliest language is the first."""
        shares = {
            one.token_id: math.exp(one.logprob) for one in ranked if one.token_id in window.plan.languages
        }
        best = ranked[0].token_id
        total = sum(shares.values())
        can_tell = total >= _MIN_SPEECH_PROB and window.sound_end >= _MIN_SECONDS
        return cls(best, shares, shares[best] / total if can_tell else 0.0)

    @property
    def is_sure(self) -> bool:
        return self.confidence >= _SURE


def choose_language(guesses: list[LanguageGuess | None], current: int | None) -> int | None:
    """Return the language for the first of a clip's remaining `guesses`, after a window in `current`.

    None stands for a guess that is still to come, and is returned if the choice needs it.
    """
    if (own := guesses[0]) is None or own.is_sure:
        return own and own.best
    if current is not None:
        if own.best == current or own.confidence < _LIKELY or len(guesses) == 1:
            return current
        if (following := guesses[1]) is None:
            return None
        return own.best if following.best == own.best and following.confidence >= _LIKELY else current
    votes: defaultdict[int, float] = defaultdict(float)
    for guess in guesses[: 1 + _LOOK_AHEAD]:
        if guess is None or guess.is_sure:
            return guess and guess.best
        for language, probability in guess.probabilities.items():
            votes[language] += probability
    return max(votes, key=votes.__getitem__)
