"""Reads the recordings of a request for a transcript, and cuts them into windows."""

from collections.abc import Iterator
from typing import NamedTuple

from despina.engine.chat.messages import Attachment
from despina.engine.config.settings import Settings
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.raw_input import RawInput, naming_item
from despina.multimodal.windows import Window


class Clip(NamedTuple):
    """One of a request's files, which has been checked but not yet decoded."""

    item: Attachment
    number: int  # among the request's items of the same modality, for error messages
    data: bytes
    files: MediaReader
    max_seconds: float

    def windows(self, sample_rate: int, max_samples: int) -> Iterator[Window]:
        """Decode the file as its windows are read, for as long as the request wants them."""
        with naming_item(self.item, self.number):
            for window in self.files.windows(self.data, sample_rate, self.max_seconds, max_samples):
                self.files.check_wanted()
                yield window


def read_clips(raw: RawInput, files: MediaReader, settings: Settings) -> list[Clip]:
    """Read and check all of the request's files, so that a bad one is refused before any output."""
    max_seconds = settings.max_audio_seconds
    clips = []
    for modality, payloads in raw.media.items():
        for number, payload in enumerate(payloads):
            item = Attachment(modality, payload)
            with naming_item(item, number):
                data = files.read(payload)
                files.call("check_audio", data, max_seconds)
            clips.append(Clip(item, number, data, files, max_seconds))
    return clips
