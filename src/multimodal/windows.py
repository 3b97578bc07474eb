"""Cuts a recording of any length into windows that a speech model can take, at its quietest points."""

from collections.abc import Iterable, Iterator

import numpy as np

_FRAMES_PER_SECOND = 50
_PAUSE_FRAMES = 20  # longer than the gaps inside a word
_LEAD_FRAMES = 10  # of silence kept ahead of a sound
_INAUDIBLE = 10 ** (-70 / 10)  # powers, from decibels under full scale
_FAINT = 10 ** (-35 / 10)
_RISE = 10 ** (9 / 10)  # over the noise floor; syllables rise far more, and hiss or hum far less


def _frame_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    size = min(rate // _FRAMES_PER_SECOND, len(samples))
    return samples[: len(samples) // size * size].reshape(-1, size).var(axis=1)  # so an offset is no sound


def _audible_frames(samples: np.ndarray, rate: int) -> np.ndarray:
    powers = _frame_powers(samples, rate)
    return np.flatnonzero(powers > np.clip(np.percentile(powers, 10) * _RISE, _INAUDIBLE, _FAINT))


def is_silent(samples: np.ndarray, rate: int) -> bool:
    """Nothing but faint, steady noise, if that."""
    return not len(_audible_frames(samples, rate))


def _quietest_point(samples: np.ndarray, rate: int) -> int:
    """The middle of the deepest pause in the last third; of equal ones, the latest."""
    pauses = np.convolve(_frame_powers(samples, rate), np.ones(_PAUSE_FRAMES), "valid")
    backwards = pauses[: len(pauses) * 2 // 3 : -1]
    return (len(pauses) - 1 - int(backwards.argmin()) + _PAUSE_FRAMES // 2) * (rate // _FRAMES_PER_SECOND)


def _leading_silence(samples: np.ndarray, rate: int) -> int:
    audible = _audible_frames(samples, rate)
    first = audible[0] if len(audible) else len(samples) * _FRAMES_PER_SECOND // rate
    return max(0, int(first) - _LEAD_FRAMES) * (rate // _FRAMES_PER_SECOND)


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
            if (cut := _leading_silence(samples[:max_samples], rate)) < rate:
                cut = _quietest_point(samples[:max_samples], rate)
                yield samples[:cut]
            held, num_held = [samples[cut:]], len(samples) - cut
    samples = np.concatenate(held)
    yield samples[_leading_silence(samples, rate) :] if is_long else samples
