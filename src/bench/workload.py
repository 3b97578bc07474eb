"""Seeded requests: the same seed gives every server the same work."""

import io
import wave
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from despina.errors import DespinaError

# Each is one token in common vocabularies, so a prompt's length needs no tokenizer.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work government number night point "
    "home water room mother area money story fact month right study book eye job word business side kind "
    "head house service friend father power hour game line end law car city name team idea body back face"
).split()
_SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Job:
    """One request to send."""

    text: str
    max_tokens: int
    media: Literal["image", "audio"] | None = None
    file: bytes = b""  # a JPEG or a WAV


@dataclass(frozen=True)
class Workload:
    """The ranges from which jobs are drawn."""

    input_tokens: tuple[int, int] = (32, 128)  # both ends included; media tokens come on top
    output_tokens: tuple[int, int] = (32, 128)
    media: Literal["image", "audio"] | None = None
    same_media: bool = False  # one file, with a new prompt each time
    image_size: tuple[int, int] = (512, 512)
    audio_seconds: float = 5.0
    seed: int = 0

    def jobs(self, count: int, prompts: Sequence[str] = ()) -> list[Job]:
        """Make `count` jobs. Their texts are `prompts` in turn, or else random words."""
        random = np.random.default_rng(self.seed)
        file = b""
        jobs = []
        for index in range(count):
            num_words, max_tokens = (
                int(random.integers(low, high + 1)) for low, high in (self.input_tokens, self.output_tokens)
            )
            if self.media and not (file and self.same_media):
                is_image = self.media == "image"
                file = _jpeg(random, self.image_size) if is_image else _wav(random, self.audio_seconds)
            text = prompts[index % len(prompts)] if prompts else " ".join(random.choice(_WORDS, num_words))
            jobs.append(Job(text, max_tokens, self.media, file))
        return jobs


class _Record(msgspec.Struct):
    prompt: str


def read_prompts(path: Path) -> list[str]:
    """Read a prompt from each line. In a .jsonl file it is the line's `prompt`, as for `vllm bench`."""
    prompts = []
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise DespinaError(f"cannot read {path} as UTF-8 text: {error}") from error
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                prompts.append(
                    msgspec.json.decode(line, type=_Record).prompt if path.suffix == ".jsonl" else line
                )
        except msgspec.DecodeError as error:
            raise DespinaError(f"{path}, line {number}: {error}") from error
    if not prompts:
        raise DespinaError(f"{path} has no prompts")
    return prompts


def _jpeg(random: np.random.Generator, size: tuple[int, int]) -> bytes:
    from PIL import Image

    # Enlarged noise compresses about as a photo does. Plain noise would be many times larger.
    coarse = random.integers(0, 256, (size[1] // 16 + 1, size[0] // 16 + 1, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def _wav(random: np.random.Generator, seconds: float) -> bytes:
    count = max(1, round(seconds * _SAMPLE_RATE))
    note = _SAMPLE_RATE // 4
    pitch = np.repeat(random.uniform(100, 1000, count // note + 1), note)[:count]
    samples = 8000 * np.sin(2 * np.pi * np.cumsum(pitch) / _SAMPLE_RATE)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, _SAMPLE_RATE, count, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()
