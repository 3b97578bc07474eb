"""Mixes channels down to one. The mix is their mean, except where a sound would cancel out in it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

import numpy as np

_BAND_HERTZ = 250
_SPEECH_BANDS = 16  # up to 4 kHz
_PARTS = 4  # of a block, each of which is searched for a sound that cancels
_ROUND_SIZE = 400  # a Fourier transform is slow if its size has a large prime factor, as 22,048 has
_OPPOSED = -0.5  # the agreement at which a sum loses half of the power
_MIN_OPPOSED_BANDS = 3  # in one or two, the harmonics of two voices may meet by chance
_INVERTED = -0.9999  # whatever else is in such a band is over 40 dB fainter


@lru_cache(8)
def _hann(size: int) -> np.ndarray:
    """Return a window whose copies add up to one, if each overlaps the last by half."""
    return np.hanning(size + 1)[:-1]


def _agreement(first: np.ndarray, second: np.ndarray, band_size: int) -> np.ndarray:
    """Compare two spectra in each band: 1 if they are equal, 0 if unrelated, and -1 if one is inverted."""
    starts = np.arange(0, first.shape[-1], band_size)
    shared = np.add.reduceat(2 * (first * second.conj()).real, starts, axis=-1)
    total = np.add.reduceat(np.abs(first) ** 2 + np.abs(second) ** 2, starts, axis=-1)
    return shared / (total + np.finfo(float).tiny)


def _cancels(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the sum of two channels loses a sound. Bands count alike, so that hum hides nothing."""
    if np.array_equal(first, second):
        return False
    if 2 * (first @ second) < _OPPOSED * (first @ first + second @ second):
        return True
    parts = np.stack([first, second]).reshape(2, _PARTS, -1)
    band_size = _BAND_HERTZ // _PARTS
    one, other = np.fft.rfft(parts * _hann(parts.shape[-1]))[..., : _SPEECH_BANDS * band_size]
    num_opposed = (_agreement(one, other, band_size) < _OPPOSED).sum(axis=-1)
    return bool(num_opposed.max() >= _MIN_OPPOSED_BANDS)


def _turned(channel: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Return `channel` with phases at which nothing in it cancels `mix`.

    A band that is the inverse of the mix's is inverted back. Any other may hold both an inverted sound and an
    upright one, such as a voice and hum. It gets a quarter turn, which keeps both at half their power.
    """
    spectrum = np.fft.rfft(channel)
    is_inverted = _agreement(np.fft.rfft(mix), spectrum, _BAND_HERTZ) < _INVERTED
    if is_inverted.all():
        return -channel
    turns = np.where(is_inverted, -1, 1j).repeat(_BAND_HERTZ)[: len(spectrum)]
    return np.fft.irfft(spectrum * turns, len(channel))


def _restored(block: np.ndarray) -> np.ndarray:
    """Return what the mean of a second's [samples, channels] lacks, faded in and out. Mostly, it is zero."""
    fade = _hann(len(block))
    lack = np.zeros(len(block))
    mix = block[:, 0].astype(float)
    for samples in block.T[1:]:
        channel = samples.astype(float)
        if _cancels(mix, channel):
            lack += _turned(channel * fade, mix * fade) - channel * fade
            channel = _turned(channel, mix)
        mix += channel
    return lack / block.shape[1]


def _pieces(frames: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroup `frames` into pieces of `size` samples. The last may be shorter."""
    held: list[np.ndarray] = []
    num_held = 0
    for frame in frames:
        held.append(frame)
        num_held += len(frame)
        while num_held >= size:
            samples = np.concatenate(held)
            yield samples[:size]
            held = [samples[size:]]
            num_held = num_held - size
    if num_held:
        yield np.concatenate(held)


def downmix(frames: Iterable[np.ndarray], rate: int, num_channels: int) -> Iterator[np.ndarray]:
    """Turn a run of [samples, channels] into mono. FFmpeg's own downmix drops channels, and lets them cancel.

    A miswired cable or a balanced microphone on a stereo input inverts a channel, perhaps only for a while.
    So each second is judged by itself, in blocks that overlap by half.
    """
    if num_channels == 1:
        yield from (frame[:, 0] for frame in frames)
        return
    half = rate // 2 // _ROUND_SIZE * _ROUND_SIZE
    earlier = np.zeros((half, num_channels), np.float32)
    unfinished = np.zeros(0)
    for piece in chain(_pieces(frames, half), [earlier[:0]]):
        padded = np.pad(piece, ((0, half - len(piece)), (0, 0)))
        lack = _restored(np.concatenate([earlier, padded]))
        if len(unfinished):
            yield (unfinished + lack[: len(unfinished)]).astype(np.float32)
        mean = piece.T.copy().mean(axis=0)  # NumPy is slow along a short last axis
        earlier = padded
        unfinished = mean + lack[half : half + len(piece)]
