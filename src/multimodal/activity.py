"""Tells sounds from silence and steady noise. Only changes count, so a recording's level does not."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FRAMES_PER_SECOND = 50

# Bins are 25 Hz wide, so the bands are 500 Hz wide and reach 3.6 kHz.
_FIRST_BIN = 3
_BAND_BINS = 20
_NUM_BANDS = 7
_SYLLABLE_FRAMES = 5
_STEADY_FRAMES = 100  # a voice falls back within this time, in some band
_MIN_JUDGED_FRAMES = 20  # a shorter clip may be all one vowel
_RISE = 10 ** (7 / 10)  # over the noise floor; hiss rises by 4 dB, and a voice 10 dB under it by 9
_RANGE = 10 ** (-80 / 10)  # Whisper's features end this far under their peak
_ROUNDING_POWER = 2.0**-30 / 12  # of 16-bit samples. Their last bit flickers in silence, and is no sound


def band_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the power in [bands, frames]. Each frequency is weighed by its median, so hum masks nothing."""
    hop = rate // FRAMES_PER_SECOND
    padded = np.pad(samples, (0, max(0, 2 * hop - len(samples))))
    frames = sliding_window_view(padded, 2 * hop)[::hop]
    taper = np.blackman(2 * hop)
    spectra = np.fft.rfft(frames * taper)[:, _FIRST_BIN : _FIRST_BIN + _BAND_BINS * _NUM_BANDS]
    powers = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T)
    powers += powers.max() * _RANGE + _ROUNDING_POWER * (taper @ taper)
    weighed = powers / np.median(powers[:, ::_SYLLABLE_FRAMES], axis=1, keepdims=True)
    return weighed.reshape(_NUM_BANDS, _BAND_BINS, -1).mean(axis=1)


def _extended(powers: np.ndarray, num_frames: int) -> np.ndarray:
    return np.pad(powers, ((0, 0), (num_frames, num_frames)), "edge")


def _noise_floor(powers: np.ndarray) -> np.ndarray:
    """Return the highest power that lasts two seconds round each frame. It follows noise that changes."""
    size = min(_STEADY_FRAMES, powers.shape[1])
    lasting = sliding_window_view(powers, size, axis=1).min(axis=-1)
    return sliding_window_view(_extended(lasting, size - 1), size, axis=1).max(axis=-1)


def _unpadded(samples: np.ndarray, hop: int) -> tuple[int, np.ndarray]:
    """Return the first frame and the samples between leading and trailing zeros, if enough to judge.

    Recorders and editors pad with zeros, which say nothing of the noise between them.
    """
    live = np.flatnonzero(samples)
    if not len(live) or live[-1] - live[0] <= (_MIN_JUDGED_FRAMES + 1) * hop:
        return 0, samples
    first_frame = int(live[0]) // hop
    return first_frame, samples[first_frame * hop : live[-1] + 1]


def audible_frames(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the numbers of the frames in which some band rises over its noise floor."""
    first_frame, samples = _unpadded(samples, rate // FRAMES_PER_SECOND)
    powers = band_powers(samples, rate)
    num_frames = powers.shape[1]
    if num_frames < _MIN_JUDGED_FRAMES:
        has_signal = len(samples) > 0 and np.ptp(samples) != 0
        return np.arange(num_frames if has_signal else 0)
    syllables = sliding_window_view(powers, _SYLLABLE_FRAMES, axis=1).mean(axis=-1)
    syllables = _extended(syllables, _SYLLABLE_FRAMES // 2)
    # The frame's own power counts too, so that a click does not seem as long as a syllable.
    rises = np.minimum(powers, syllables) > _RISE * _noise_floor(syllables)
    return first_frame + np.flatnonzero(rises.any(axis=0))


def is_silent(samples: np.ndarray, rate: int) -> bool:
    """Return whether `samples` hold nothing but silence or steady noise."""
    return not len(audible_frames(samples, rate))
