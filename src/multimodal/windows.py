"""Cuts a recording of any length into windows that a speech model can take, at its quietest points."""

from collections.abc import Iterable, Iterator

import numpy as np

_FRAMES_PER_SECOND = 50
_PAUSE_FRAMES = 20  # longer than the gaps inside a word
_LEAD_FRAMES = 10  # of silence kept ahead of a sound
_INAUDIBLE = 10 ** (-80 / 10)  # powers, from decibels under full scale
_FAINT = 10 ** (-35 / 10)
_RISE = 10 ** (9 / 10)  # over the noise floor; syllables rise far more, and hiss far less


def _frame_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    """Of the change from sample to sample, in which hum and rumble cannot drown quiet speech."""
    size = min(rate // _FRAMES_PER_SECOND, len(samples))
    changes = np.diff(samples, prepend=samples[0])[: len(samples) // size * size]
    return np.square(changes).reshape(-1, size).mean(axis=1)


def _audible_frames(samples: np.ndarray, rate: int) -> np.ndarray:
    powers = _frame_powers(samples, rate)
    live = powers[powers > _INAUDIBLE]  # a stretch of zeros says nothing of the noise elsewhere
    threshold = min(np.percentile(live, 10) * _RISE, _FAINT) if len(live) else _INAUDIBLE
    return np.flatnonzero(powers > threshold)


def is_silent(samples: np.ndarray, rate: int) -> bool:
    """Nothing but faint, steady noise, if that."""
    return not len(_audible_frames(samples, rate))


def _quietest_point(samples: np.ndarray, rate: int) -> int:
    """The middle of the deepest pause in the last third; of equal ones, the latest."""
    pauses = np.convolve(_frame_powers(samples, rate), np.ones(_PAUSE_FRAMES), "valid")
    backwards = pauses[: len(pauses) * 2 // 3 : -1]
    return (len(pauses) - 1 - int(backwards.argmin()) + _PAUSE_FRAMES // 2) * (rate // _FRAMES_PER_SECOND)


def _leading_silence(samples: np.ndarray, rate: int) -> int:
    """How many samples can go: none, unless it is a second or more."""
    size, audible = rate // _FRAMES_PER_SECOND, _audible_frames(samples, rate)
    end = (int(audible[0]) if len(audible) else len(samples) // size) - _LEAD_FRAMES
    # Judged by itself too: beside a loud voice, a soft one can pass for the noise floor.
    return end * size if end >= _FRAMES_PER_SECOND and is_silent(samples[: end * size], rate) else 0


def windows(pieces: Iterable[np.ndarray], rate: int, max_samples: int) -> Iterator[np.ndarray]:
    """A recording that fits one window is that window. In a longer one, a window starts with a sound.

    Whisper often invents words for a long silence at a window's start.
    """
    held: list[np.ndarray] = []
    num_held, is_long = 0, False
    for piece in pieces:
        held.append(piece)
        num_held += len(piece)
        while num_held > max_samples:
            samples, is_long = np.concatenate(held), True
            if not (cut := _leading_silence(samples[:max_samples], rate)):
                cut = _quietest_point(samples[:max_samples], rate)
                yield samples[:cut]
            held, num_held = [samples[cut:]], len(samples) - cut
    samples = np.concatenate(held)
    yield samples[_leading_silence(samples, rate) :] if is_long else samples
