"""What the frontend must know of a transcription's windows, to decode them as Whisper was trained to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from despina.engine.request import MediaItem, Prompt, TokenFilter

_FRAMES_PER_SECOND = 100  # of the log-mel features
# All in seconds.
_LONG_SILENCE = 1.2
_LEAD = 0.2  # of silence that is kept ahead of a sound
_FIVE_FRAMES = 0.09  # five frames in a row start within this time


@dataclass
class TranscriptionPlan:
    """What the windows of one request share."""

    start_id: int  # <|startoftranscript|>
    end_id: int
    no_speech_id: int
    first_timestamp_id: int
    languages: Mapping[int, str]  # each language's token, and its name
    language_position: int | None  # where a prompt takes the detected language's token; None if it is given
    is_timed: bool  # the windows are decoded with timestamps, and decoded again if need be
    seconds: float = 0.0  # of all the audio that has been read

    @property
    def language_filter(self) -> TokenFilter:
        return TokenFilter(tuple(self.languages), keep=True)


class SpeechWindow(NamedTuple):
    """A stretch of a clip that Whisper hears at once."""

    plan: TranscriptionPlan
    clip: int  # which of the request's files
    start: float  # seconds into the clip; below 0 if silence is put ahead of that
    seconds: float
    sounds: np.ndarray  # the time in it of each 20 ms that is audible

    @property
    def sound_end(self) -> float:
        if not len(self.sounds):
            return 0.0
        return float(self.sounds[-1])

    @property
    def has_only_clicks(self) -> bool:
        """Whether no sound in it lasts a tenth of a second."""
        spans_of_five = self.sounds[4:] - self.sounds[:-4]
        return not (spans_of_five < _FIVE_FRAMES).any()

    def after(self, seconds: float) -> "SpeechWindow":
        """Return the part from `seconds` on, less any long silence that it would start with."""
        sounds = self.sounds[self.sounds >= seconds]
        if len(sounds) and sounds[0] - seconds > _LONG_SILENCE:
            seconds = float(sounds[0]) - _LEAD
        return self._replace(
            start=self.start + seconds, seconds=self.seconds - seconds, sounds=sounds - seconds
        )

    def with_lead(self, max_seconds: float) -> "SpeechWindow":
        """Start earlier if the clip begins with a sound, and there is room.

        With timestamps, Whisper takes such words for the end of an earlier window's, and may leave them out.
        """
        clip_begins_with_sound = self.start == 0 and self.sounds[0] < _LEAD / 2
        has_room = self.seconds + _LEAD <= max_seconds
        if not (clip_begins_with_sound and has_room):
            return self
        return self._replace(start=-_LEAD, seconds=self.seconds + _LEAD, sounds=self.sounds + _LEAD)


def prompt_from(prompt: Prompt, seconds: float) -> Prompt:
    """Return a window's `prompt` without the first `seconds` of its audio."""
    cut = round(seconds * _FRAMES_PER_SECOND)

    def shifted(item: MediaItem) -> MediaItem:
        rest = item.inputs["input_features"][..., cut:]
        silence = max(rest.max() - 2, -1.5)  # where the feature extractor clips it
        padding = [(0, 0), (0, 0), (0, cut)]  # after the last frame
        features = np.pad(rest, padding, constant_values=silence)
        key = item.key + b" from %d" % cut
        return MediaItem(key, {"input_features": features}, item.positions)

    return prompt.with_media(shifted)
