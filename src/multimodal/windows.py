"""Splitting of a recording of any length, at its quietest points, into windows for a speech model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_FRAMES_PER_SECOND = 50
_PAUSE_FRAMES = 20  # longer than the gaps inside a word
_LEAD_FRAMES = 10  # of silence kept ahead of a sound
_INAUDIBLE = 10 ** (-80 / 10)  # powers, from decibels under full scale
_FAINT = 10 ** (-35 / 10)
_RISE = 10 ** (9 / 10)  # over the noise floor; syllables rise far more, and hiss far less


class Window(NamedTuple):
    start: float  # seconds into the recording
    samples: np.ndarray
    sounds: np.ndarray  # the time in it of each 20 ms that is audible; none if it is silent


def _frame_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return each frame's power after differencing `samples`, so that hum and rumble cannot mask speech."""
    size = min(rate // _FRAMES_PER_SECOND, len(samples))
    changes = np.diff(samples, prepend=samples[0])[: len(samples) // size * size]
    return np.square(changes).reshape(-1, size).mean(axis=1)


def _audible_frames(samples: np.ndarray, rate: int) -> np.ndarray:
    powers = _frame_powers(samples, rate)
    live = powers[powers > _INAUDIBLE]  # a stretch of zeros says nothing of the noise elsewhere
    threshold = min(np.percentile(live, 10) * _RISE, _FAINT) if len(live) else _INAUDIBLE
    return np.flatnonzero(powers > threshold)


def is_silent(samples: np.ndarray, rate: int) -> bool:
    """Return whether `samples` hold nothing but silence or faint, steady noise."""
    return not len(_audible_frames(samples, rate))


def _quietest_point(samples: np.ndarray, rate: int) -> int:
    """Return the index of the middle of the quietest pause in the last third of `samples`; latest on ties."""
    pauses = np.convolve(_frame_powers(samples, rate), np.ones(_PAUSE_FRAMES), "valid")
    backwards = pauses[: len(pauses) * 2 // 3 : -1]
    return (len(pauses) - 1 - int(backwards.argmin()) + _PAUSE_FRAMES // 2) * (rate // _FRAMES_PER_SECOND)


def _leading_silence(samples: np.ndarray, rate: int) -> int:
    """Return how many leading `samples` to drop as silence: none, unless they last a second or more."""
    size, audible = rate // _FRAMES_PER_SECOND, _audible_frames(samples, rate)
    end = (int(audible[0]) if len(audible) else len(samples) // size) - _LEAD_FRAMES
    # Judged by itself too: beside a loud voice, a soft one can pass for the noise floor.
    return end * size if end >= _FRAMES_PER_SECOND and is_silent(samples[: end * size], rate) else 0


def _window(start: int, samples: np.ndarray, rate: int) -> Window:
    return Window(start / rate, samples, _audible_frames(samples, rate) / _FRAMES_PER_SECOND)


def windows(chunks: Iterable[np.ndarray], rate: int, max_samples: int) -> Iterator[Window]:
    """Regroup `chunks` into windows of at most `max_samples`. A recording that fits one is left as it is.

    In a longer one, windows start with a sound: Whisper often invents words for a long leading silence.
    """
    held: list[np.ndarray] = []
    start = num_held = 0
    for chunk in chunks:
        held.append(chunk)
        num_held += len(chunk)
        while num_held > max_samples:
            samples = np.concatenate(held)
            if not (cut := _leading_silence(samples[:max_samples], rate)):
                cut = _quietest_point(samples[:max_samples], rate)
                yield _window(start, samples[:cut], rate)
            held, start, num_held = [samples[cut:]], start + cut, len(samples) - cut
    samples = np.concatenate(held)
    cut = _leading_silence(samples, rate) if start else 0
    yield _window(start + cut, samples[cut:], rate)
