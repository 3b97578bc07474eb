"""Makes a transcript's segments from the text that is really output, so that they add up to it."""

from collections import deque

from despina.engine.outputs.output import Output, Segment
from despina.engine.transcription.window_decoding import Attempt, TimedTokens


class SegmentWriter:
    def __init__(self) -> None:
        self._text = ""  # output, and in no segment yet
        self._waiting: deque[tuple[Segment, int]] = deque()  # each with the length of its text

    def add(self, attempt: Attempt, timed: TimedTokens, output: Output, num_held: int) -> None:
        """Note that `timed` has given `output`, and that `num_held` more characters are held back."""
        self._text += output.text
        length = len(self._text) + num_held - sum(length for _, length in self._waiting)
        window = attempt.window
        languages = attempt.window.plan.languages
        spoken = [languages[one] for one in attempt.request.prompt.token_ids if one in languages]
        spoken = spoken or list(languages.values())
        segment = Segment(
            clip=window.clip,
            start=round(max(0.0, window.start + timed.start), 2),
            end=round(max(0.0, window.start + timed.end), 2),
            text="",
            token_ids=output.token_ids,
            language=spoken[0] if len(spoken) == 1 else None,
            temperature=attempt.request.sampling.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=attempt.no_speech_prob,
        )
        if output.token_ids == [window.plan.end_id]:  # no segment, though a request may have it shown
            self._text = self._text[: len(self._text) - max(0, length)]
        else:
            self._waiting.append((segment, max(0, length)))

    def take(self, is_last: bool) -> tuple[Segment, ...]:
        """Return the segments whose text is all out, or is all that there will be."""
        segments = []
        while self._waiting and (is_last or self._waiting[0][1] <= len(self._text)):
            segment, length = self._waiting.popleft()
            text = self._text[:length]
            self._text = self._text[length:]
            if text.strip():
                segments.append(segment._replace(text=text))
        return tuple(segments)
