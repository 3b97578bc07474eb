"""Audio for the tests. Only `encoded` needs more than the standard library and NumPy."""

import io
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


def encoded(samples, container, codec, rate=RATE, layout="mono", **options):
    """16 kHz mono samples in another format. FFmpeg converts the rate and the channels."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})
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
}
