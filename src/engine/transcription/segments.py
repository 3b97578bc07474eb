"""Makes a transcript's segments from the text that is really output, so that they add up to it."""

from collections import deque
from typing import NamedTuple

from despina.engine.outputs.output import Output, Segment
from despina.engine.transcription.window_decoding import Attempt, TimedTokens


class _WaitingSegment(NamedTuple):
    segment: Segment  # still without its text
    text_length: int


class SegmentWriter:
    """Holds each segment until its text is out. A stop string may hold that text back, or cut it."""

    def __init__(self) -> None:
        self._text = ""  # that has been output, and is in no segment yet
        self._waiting: deque[_WaitingSegment] = deque()

    def add(self, attempt: Attempt, timed: TimedTokens, output: Output, num_held: int) -> None:
        """Note that `timed` has given `output`, and that `num_held` more characters are held back."""
        self._text += output.text
        num_claimed = sum(waiting.text_length for waiting in self._waiting)
        text_length = max(0, len(self._text) + num_held - num_claimed)
        window = attempt.window
        if output.token_ids == [window.plan.end_id]:
            # The end token is in no segment, though a request may have it shown in the text.
            self._text = self._text[: len(self._text) - text_length]
            return
        segment = Segment(
            clip=window.clip,
            start=_rounded_time(window.start + timed.start),
            end=_rounded_time(window.start + timed.end),
            text="",
            token_ids=output.token_ids,
            language=attempt.language,
            temperature=attempt.request.sampling.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=attempt.no_speech_prob,
        )
        self._waiting.append(_WaitingSegment(segment, text_length))

    def take(self, is_last: bool) -> tuple[Segment, ...]:
        """Return the segments whose text is all out, or is all that there will be."""
        segments = []
        while self._waiting:
            segment, text_length = self._waiting[0]
            if text_length > len(self._text) and not is_last:
                break
            self._waiting.popleft()
            text = self._text[:text_length]
            self._text = self._text[text_length:]
            if text.strip():
                segments.append(segment._replace(text=text))
        return tuple(segments)


def _rounded_time(seconds: float) -> float:
    """Round a time in a clip. It is negative in the silence that is put ahead of the clip's start."""
    return round(max(0.0, seconds), 2)
