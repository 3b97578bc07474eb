"""Whisper on the library: speed beside transformers' `generate`, and memory for a long recording.

python benchmarks/whisper_speed.py speed
python benchmarks/whisper_speed.py memory
"""

import argparse
import io
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import av
import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from despina import Engine
from despina.multimodal.audio import decode_audio

RATE = 16000
SPEECH = decode_audio((Path(__file__).parents[1] / "samples/media/speech.wav").read_bytes(), RATE, 30)
# No answer may come from a cache.
SETTINGS = {"dtype": "float32", "enable_prefix_caching": False, "mm_processor_cache_gb": 0}
# No timestamps and no retries, as in `generate`. These clips repeat a sentence, which would pass for a loop.
PLAIN = {"min_tokens": 1}


def sentence(rng: np.random.Generator) -> np.ndarray:
    """The sample sentence at a random pace, over faint hiss, and a pause."""
    paced = np.interp(np.arange(0, len(SPEECH), rng.uniform(0.9, 1.1)), np.arange(len(SPEECH)), SPEECH)
    padded = np.pad(paced, (0, int(rng.uniform(0.2, 0.6) * RATE)))
    return (padded + rng.normal(0, 0.001, len(padded))).astype(np.float32)


def audio_file(pieces: Iterable[np.ndarray], container: str, codec: str) -> bytes:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as file:
        stream = file.add_stream(codec, rate=RATE, layout="mono")
        for piece in pieces:
            frame = av.AudioFrame.from_ndarray(piece[None], "flt", "mono")
            frame.sample_rate = RATE
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def timed(work: Callable[[], list[str]]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    texts = work()
    return time.perf_counter() - start, texts


def compare_speed(model_name: str, clips: list[bytes], num_rounds: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = WhisperForConditionalGeneration.from_pretrained(model_name, dtype=torch.float32).to(device)
    processor = WhisperProcessor.from_pretrained(model_name)
    engine = Engine(model_name, gpu_memory_utilization=0.5, **SETTINGS)
    seconds = [len(decode_audio(clip, RATE, 30)) / RATE for clip in clips]
    print(
        f"{model_name} on {device}: {len(clips)} clips "
        f"of {min(seconds):.1f} to {max(seconds):.1f} s, {sum(seconds):.0f} s in all"
    )

    for language in (None, "en"):

        def theirs(language: str | None = language) -> list[str]:
            waves = [decode_audio(clip, RATE, 30) for clip in clips]
            features = processor(waves, sampling_rate=RATE, return_tensors="pt").input_features.to(device)
            token_ids = model.generate(features, language=language, task="transcribe", max_new_tokens=444)
            return processor.batch_decode(token_ids, skip_special_tokens=True)

        def ours(language: str | None = language) -> list[str]:
            streams = [engine.stream(audio=[clip], language=language, **PLAIN) for clip in clips]
            return [stream.result().text for stream in streams]

        rounds = [(timed(theirs), timed(ours)) for _ in range(1 + num_rounds)][1:]  # in turn, after a warm-up
        their_speed, our_speed = (
            sum(seconds) / statistics.median(one[side][0] for one in rounds) for side in (0, 1)
        )
        (_, their_texts), (_, our_texts) = rounds[-1]
        num_equal = sum(
            one.strip() == other.strip() for one, other in zip(their_texts, our_texts, strict=True)
        )
        print(
            f"language {language or 'detected'}: transformers {their_speed:.1f}, "
            f"Despina {our_speed:.1f} audio s/s, "
            f"{our_speed / their_speed:.2f} times; {num_equal} of {len(clips)} texts equal, "
            f"{sum(len(text.split()) for text in our_texts)} words"
        )


def peak_memory(model_name: str, minutes: float) -> None:
    def sentences() -> Iterable[np.ndarray]:
        rng, num_samples = np.random.default_rng(0), 0
        while num_samples < minutes * 60 * RATE:
            yield (piece := sentence(rng))
            num_samples += len(piece)

    recording = audio_file(sentences(), "mp3", "libmp3lame")
    with Engine(model_name) as engine:
        seconds, (text,) = timed(lambda: [engine.generate(audio=[recording], **PLAIN).text])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{minutes:g} min, {len(recording) / 2**20:.1f} MiB of MP3: "
        f"peak {peak:.0f} MiB, {seconds:.0f} s, {len(text.split())} words"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument(
        "--clips", nargs="+", type=Path, help="files of up to 30 s; by default, made from the sample"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, help="measure just this length")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        os.environ["DESPINA_OPS"] = "kernels"  # a fallback must fail, not be measured
    if arguments.what == "speed":
        rng = np.random.default_rng(0)
        made = (
            audio_file([sentence(rng) for _ in range(1 + index % 8)], "wav", "pcm_s16le")
            for index in range(16)
        )
        compare_speed(
            arguments.model,
            [path.read_bytes() for path in arguments.clips or ()] or list(made),
            arguments.rounds,
        )
    elif arguments.minutes:
        peak_memory(arguments.model, arguments.minutes)
    else:
        for minutes in ("1", "60"):  # a process each, since a peak never falls
            subprocess.run([sys.executable, *sys.argv, "--minutes", minutes], check=True)


if __name__ == "__main__":
    main()
