"""Splitting of a recording of any length, at its quietest points, into windows for a speech model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from despina.multimodal.activity import FRAMES_PER_SECOND, audible_frames, band_powers, is_silent

_PAUSE_FRAMES = 20  # longer than the gaps inside a word
_LEAD_FRAMES = 10  # of silence kept ahead of a sound


class Window(NamedTuple):
    """A stretch of a recording that a speech model hears at once."""

    start: float  # seconds into the recording
    samples: np.ndarray
    sounds: np.ndarray  # the time in it of each 20 ms that is audible; none if it is silent


def _quietest_point(samples: np.ndarray, rate: int) -> int:
    """Return the index of the middle of the quietest pause in the last third of `samples`; latest on ties."""
    taper = np.hanning(_PAUSE_FRAMES)  # so that the cut falls inside a shorter pause too, and not beside it
    pauses = np.convolve(band_powers(samples, rate).mean(axis=0), taper, "valid")
    backwards = pauses[: len(pauses) * 2 // 3 : -1]
    pause_start = len(pauses) - 1 - int(backwards.argmin())
    middle_frame = pause_start + _PAUSE_FRAMES // 2
    return middle_frame * (rate // FRAMES_PER_SECOND)


def _leading_silence(samples: np.ndarray, rate: int) -> int:
    """Return how many leading `samples` to drop as silence: a second or more ahead of a sound, or none."""
    size = rate // FRAMES_PER_SECOND
    audible = audible_frames(samples, rate)
    if not len(audible):
        return 0
    end = int(audible[0]) - _LEAD_FRAMES
    # Judged by itself too: beside a loud voice, a soft one can pass for the noise floor.
    if end >= FRAMES_PER_SECOND and is_silent(samples[: end * size], rate):
        return end * size
    return 0


def _window(start: int, samples: np.ndarray, rate: int) -> Window:
    return Window(start / rate, samples, audible_frames(samples, rate) / FRAMES_PER_SECOND)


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
            cut = _leading_silence(samples[:max_samples], rate)
            if not cut:
                cut = _quietest_point(samples[:max_samples], rate)
                yield _window(start, samples[:cut], rate)
            held = [samples[cut:]]
            start = start + cut
            num_held = len(samples) - cut
    samples = np.concatenate(held)
    cut = _leading_silence(samples, rate) if start else 0
    yield _window(start + cut, samples[cut:], rate)
