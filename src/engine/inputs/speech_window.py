"""What the frontend must know of a transcription's windows, to decode them as Whisper was trained to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from despina.engine.scheduler.request import TokenFilter


@dataclass
class TranscriptionPlan:
    """What the windows of one request share."""

    start_id: int  # <|startoftranscript|>
    end_id: int
    no_speech_id: int
    first_timestamp_id: int
    languages: Mapping[int, str]  # each language's token, and its code
    language_position: int | None  # where a prompt takes the detected language's token; None if it is given
    is_timed: bool  # the windows are decoded with timestamps, and decoded again if need be
    seconds: float = 0.0  # of all the audio that has been read

    @property
    def language_filter(self) -> TokenFilter:
        return TokenFilter(tuple(self.languages), keep=True)


class SpeechWindow(NamedTuple):
    plan: TranscriptionPlan
    clip: int  # which of the request's files
    start: float  # seconds into the clip
    seconds: float
    sound_seconds: float  # where in it the last sound ends
