"""Whisper beside faster-whisper, on recordings of your choice: speed, and word error rate.

python -m benchmarks.whisper_peers speed --folder ~/peers talk.mp3
python -m benchmarks.whisper_peers errors --folder ~/peers talk.mp3 interview.mp3
"""

import argparse
import io
import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import regex
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from benchmarks.peers_install import CORES, checkpoint
from benchmarks.whisper_speed import RATE, audio_file
from despina import Engine
from despina.multimodal.audio import decode_audio

PEER = ("faster-whisper==1.2.1", "ctranslate2==4.9.5", "onnxruntime==1.32.0")
UNCACHED = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0, "own_process": True}
PRECISIONS = {"float32": {"dtype": "float32"}, "int8": {"quantization": "int8"}}
# Chinese and Japanese have no spaces, so each character counts as a word.
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]|[^\s\p{Han}\p{Hiragana}\p{Katakana}ー]+")


def load_peer(folder, model, precision):
    """Install faster-whisper in `folder`, and convert `model` with CTranslate2's own tool."""
    if not (packages := folder / "faster-whisper").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
        subprocess.run([*install, *PEER], check=True)
    sys.path.append(str(packages))
    import ctranslate2
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    ctranslate2.set_random_seed(0)  # for its retries
    if not (converted := folder / f"{model.rpartition('/')[2]}-ctranslate2").exists():
        TransformersConverter(checkpoint(model), copy_files=["tokenizer.json"]).convert(str(converted))
    return WhisperModel(str(converted), "cpu", compute_type=precision, cpu_threads=CORES)


def their_text(peer, data, **options):
    segments, _ = peer.transcribe(io.BytesIO(data), multilingual=not options.get("language"), **options)
    return "".join(segment.text for segment in segments)


def words_of(text):
    return WORD.findall(BasicTextNormalizer()(text))


def edit_distance(words, reference):
    row = list(range(len(reference) + 1))
    for count, word in enumerate(words, 1):
        above, row = row, [count]
        for at, wanted in enumerate(reference):
            row.append(min(above[at] + (word != wanted), above[at + 1] + 1, row[-1] + 1))
    return row[-1]


def long_recording(recordings, seconds):
    """The recordings over and over, each time at another pace, so that no two windows are the same."""
    rng, pieces = np.random.default_rng(0), []
    for samples in itertools.cycle([decode_audio(data, RATE, 7200) for data in recordings]):
        places = np.arange(0, len(samples), rng.uniform(0.95, 1.05))
        pieces += [np.interp(places, np.arange(len(samples)), samples), np.zeros(RATE // 2)]
        if sum(map(len, pieces)) >= seconds * RATE:
            return audio_file([np.concatenate(pieces)[: seconds * RATE].astype(np.float32)], "flac", "flac")


def compare_speed(arguments, recordings):
    data, language = long_recording(recordings, seconds := 60 * arguments.minutes), arguments.language
    for precision, settings in PRECISIONS.items():
        model = load_peer(arguments.folder, arguments.model, precision)
        from faster_whisper import BatchedInferencePipeline

        peer = BatchedInferencePipeline(model)
        with Engine(arguments.model, **UNCACHED, **settings) as engine:
            # Greedy, as ours is. Its default of five beams is slower.
            runs = {
                "Despina": lambda data, engine=engine: engine.generate(audio=[data], language=language).text
            }
            for size in arguments.batch_sizes:
                runs[f"faster-whisper, batches of {size}"] = lambda data, peer=peer, size=size: their_text(
                    peer, data, language=language, beam_size=1, batch_size=size
                )
            times, num_words = {name: [] for name in runs}, {}
            for clip in [long_recording(recordings, 20), *[data] * arguments.rounds]:  # in turn
                for name, run in runs.items():
                    start = time.perf_counter()
                    num_words[name] = len(words_of(run(clip)))
                    times[name].append(time.perf_counter() - start)
        speeds = {name: seconds / statistics.median(spent[1:]) for name, spent in times.items()}
        for name, speed in speeds.items():
            print(f"{precision:8}{name:32}{speed:6.1f} audio s/s {num_words[name]:6} words")
        print(f"{precision:8}ratio to the best {speeds.pop('Despina') / max(speeds.values()):.2f}")


def compare_errors(arguments, recordings):
    """The reference is the larger model's transcript, by faster-whisper with its defaults."""
    larger, language = load_peer(arguments.folder, arguments.reference, "float32"), arguments.language
    references = [words_of(their_text(larger, data, language=language)) for data in recordings]
    peer = load_peer(arguments.folder, arguments.model, "float32")
    with Engine(arguments.model, dtype="float32") as engine:
        texts = {"Despina": [engine.generate(audio=[data], language=language).text for data in recordings]}
    for size in (1, 5):
        texts[f"faster-whisper, {size} beams"] = [
            their_text(peer, data, language=language, beam_size=size) for data in recordings
        ]
    print(f"{'words in the reference':28}{[len(reference) for reference in references]}")
    for name, own in texts.items():
        errors = list(map(edit_distance, map(words_of, own), references))
        print(f"{name:28}{errors} errors, {sum(errors) / sum(map(len, references)):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("what", choices=["speed", "errors"])
    add("recordings", nargs="+", type=Path)
    add("--folder", type=Path, required=True, help="for faster-whisper and its models")
    add("--model", default="openai/whisper-base")
    add("--reference", default="openai/whisper-small", help="whose transcript counts as right")
    add("--language", help="by default, both detect it for each window")
    add("--minutes", type=int, default=10)
    add("--rounds", type=int, default=3)
    add("--batch-sizes", type=int, nargs="+", default=[8, 24], help="faster-whisper's")
    arguments = parser.parse_args()
    compare = compare_speed if arguments.what == "speed" else compare_errors
    compare(arguments, [path.read_bytes() for path in arguments.recordings])


if __name__ == "__main__":
    main()
