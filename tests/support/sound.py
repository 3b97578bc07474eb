"""Audio for the tests. Only `encoded` and `spoken` need more than the standard library and NumPy."""

import io
import struct
import subprocess
import wave
from functools import cache

import numpy as np

RATE = 16000


def wav_of(samples, rate=RATE):
    """`samples` is [frames] or [frames, channels], from -1 to 1."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1 if samples.ndim == 1 else samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def samples_of(wav):
    with wave.open(io.BytesIO(wav)) as file:
        assert file.getparams()[:3] == (1, 2, RATE)
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


@cache
def melody(seconds, seed):
    """A WAV of random notes over some hiss."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    pitches = rng.uniform(100, 6000, count // 2000 + 1).repeat(2000)[:count]
    return wav_of(0.4 * np.sin(np.cumsum(pitches) * 2 * np.pi / RATE) + rng.normal(0, 0.003, count))


@cache
def spoken(text, voice="en-us"):
    """16 kHz samples of `text`, as espeak-ng says it."""
    import soxr

    with wave.open(
        io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", "-s150", f"-v{voice}", text]))
    ) as file:
        samples = np.frombuffer(file.readframes(10**8), "<i2").astype(np.float32) / 32768
        return 0.8 * soxr.resample(samples, file.getframerate(), RATE)


def encoded(samples, container, codec, rate=RATE, layout="mono", **options):
    """16 kHz mono samples in another format. FFmpeg converts the rate and the channels."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})
        if codec == "wmav2":  # which has no default
            stream.bit_rate = 64000
        for start in range(0, len(samples), 10 * RATE):
            frame = av.AudioFrame.from_ndarray(
                samples[None, start : start + 10 * RATE].astype(np.float32), "flt", "mono"
            )
            frame.sample_rate, frame.pts = RATE, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


# Arguments of `encoded`.
FORMATS = {
    "WAV, 48 kHz stereo": ("wav", "pcm_s16le", 48000, "stereo"),
    "WAV, 96 kHz 5.1, 24 bits": ("wav", "pcm_s24le", 96000, "5.1"),
    "WAV, 8 kHz mu-law": ("wav", "pcm_mulaw", 8000),
    "FLAC": ("flac", "flac", 22050),
    "MP3": ("mp3", "libmp3lame", 44100, "stereo"),
    "Ogg Vorbis": ("ogg", "vorbis", 44100, "stereo"),
    "Ogg Opus": ("ogg", "libopus", 48000),
    "M4A": ("ipod", "aac", 44100),
    "WebM": ("webm", "libopus", 48000),
    "AAC": ("adts", "aac", 16000),
    "AIFF": ("aiff", "pcm_s16be", 44100),
    "AU": ("au", "pcm_mulaw", 8000),
    "CAF": ("caf", "alac", 44100),
    "WMA": ("asf", "wmav2", 44100),
}


def _streamed_wav(samples):
    data = wav_of(samples)
    return (
        data[:4]
        + struct.pack("<I", 2_000_000_036)
        + data[8:40]
        + struct.pack("<I", 2_000_000_000)
        + data[44:]
    )


def _trimmed_flac(samples):
    """As `ffmpeg -t 3 -c copy` leaves it: the header still counts the three hours that it was cut from."""
    data = encoded(samples, "flac", "flac")
    return data[:22] + struct.pack(">I", 3 * 3600 * RATE) + data[26:]


def _second_track_is_the_default(samples):
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        streams = [file.add_stream("aac", rate=RATE, layout="mono") for _ in range(2)]
        streams[1].disposition = av.stream.Disposition.default.value
        for stream, sound in zip(streams, (0 * samples, samples), strict=True):
            frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


MISLEADING = {
    "a streaming recorder's WAV": _streamed_wav,
    "a trimmed FLAC": _trimmed_flac,
    "an MP4 whose first track is silent": _second_track_is_the_default,
}


def at_level(samples, decibels):
    """`samples` with this power, under full scale."""
    return samples * 10 ** (decibels / 20) / np.sqrt(np.mean(np.square(samples)))


def filtered(samples, gain):
    """`gain` maps frequencies in hertz to their factors."""
    return np.fft.irfft(np.fft.rfft(samples) * gain(np.fft.rfftfreq(len(samples), 1 / RATE)), len(samples))


def hiss(count, decibels, seed=0):
    return at_level(np.random.default_rng(seed).normal(size=count), decibels)


def hum(count, decibels, hertz=50):
    return at_level(np.sin(np.arange(count) * 2 * np.pi * hertz / RATE + 1), decibels)
