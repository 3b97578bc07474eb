"""Decodes one choice of a transcription, window by window, as Whisper was trained to run.

Windows run side by side. Each has its language detected, and is decoded until an attempt passes. If its
text ends before its speech, the rest becomes a window of its own. Only an accepted attempt is output.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.output import Output
from despina.engine.outputs.request_state import RequestState
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import LogitsProcessors, NewToken, PromptResult, RankedToken, Request, Sampling
from despina.engine.transcription.language import LanguageGuess, choose_language
from despina.engine.transcription.segments import SegmentWriter
from despina.engine.transcription.speech_window import SpeechWindow, prompt_from
from despina.engine.transcription.window_decoding import Attempt, TimedTokens

_TEMPERATURE_STEP = 0.2  # for each retry
_MAX_TEMPERATURE = 1.0  # of a retry
_NUM_SCORED = 20  # of the tokens that may follow the start token: the languages, and the no-speech token
# A rest is decoded if its last sound comes this late. It is "unclaimed" if the model has said that the
# speech is over, so that only its loudness suggests more.
_MIN_REST_SECONDS = 0.3
_MIN_UNCLAIMED_SECONDS = 2.0
_MAX_RESTS = 10  # of one window


@dataclass(eq=False)
class _Window:
    """A window of the recording, or the rest of one, on its way to the output."""

    request: Request  # its child requests are copies of this one
    speech: SpeechWindow
    depth: int = 0  # how many rests lie between it and a window of the recording
    is_unclaimed: bool = False
    guess: LanguageGuess | None = None
    language: int | None = None  # the token of the one that it is decoded in. A rest inherits it
    attempts: list[Attempt] = field(default_factory=list)
    accepted: Attempt | None = None
    output: deque[TimedTokens] = field(default_factory=deque)  # not yet delivered; the last ends the window


class Transcript:
    """The windows of one choice. It starts their child requests by `send`, under ids from `new_ids`."""

    def __init__(self, writer: OutputWriter, new_ids: Iterator[int], send: Callable[[Request], None]) -> None:
        self.children: dict[int, _Window] = {}  # the running ones, by request id
        self.has_all_windows = False
        self._writer = writer
        self._new_ids = new_ids
        self._send = send
        self._windows: deque[_Window] = deque()  # not yet delivered, in order
        self._undecided: deque[_Window] = deque()  # the recording's windows that have no language yet
        self._languages: dict[int, int] = {}  # by clip, as of its last decided window
        self._segments = SegmentWriter()

    @property
    def num_open(self) -> int:
        """How many of the recording's windows are not yet delivered. Rests do not count."""
        return sum(1 for window in self._windows if window.depth == 0)

    def add_window(self, request: Request, speech: SpeechWindow) -> None:
        window = _Window(request, speech)
        self._windows.append(window)
        if speech.plan.language_position is not None:
            self._undecided.append(window)
        self._begin(window, request.id)  # under this id, whose first token releases the window's features

    def add_prompt(self, result: PromptResult) -> None:
        self._writer.note_start(result)
        window = self.children[result.request_id]
        if window.attempts and result.logprobs:
            window.attempts[-1].add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        window = self.children[request_id]
        has_ended = tokens[-1].finish_reason is not None
        if has_ended:
            del self.children[request_id]
        if not window.attempts:  # the child has detected the language
            self._add_guess(window, tokens[0])
            return
        window.attempts[-1].tokens += tokens
        if has_ended:
            self._judge(window)

    def decide_languages(self) -> None:
        """Start to decode the windows whose language is now known."""
        while self._undecided:
            clip = self._undecided[0].speech.clip
            guesses = [window.guess for window in self._undecided if window.speech.clip == clip]
            is_latest_clip = len(guesses) == len(self._undecided)
            if is_latest_clip and not self.has_all_windows:
                guesses.append(None)  # for a window that may still come
            language = choose_language(guesses, current=self._languages.get(clip))
            if language is None:
                return
            self._languages[clip] = language
            window = self._undecided.popleft()
            window.language = language
            self._decode(window, next(self._new_ids))

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        """Return the deltas of the accepted windows that are next in order, up to a finish reason."""
        deltas: list[Output] = []
        while self._windows:
            window = self._windows[0]
            if window.accepted is None:
                break
            is_last_window = len(self._windows) == 1
            if is_last_window and len(window.output) == 1 and not self.has_all_windows:
                break  # whether its last token also ends the transcript is not known yet
            timed = window.output.popleft()
            if not window.output:
                self._windows.popleft()
            deltas += self._write(window.accepted, timed, joins_tokens, is_last_window)
            if deltas[-1].finish_reason:
                break
        return deltas

    def _write(
        self, attempt: Attempt, timed: TimedTokens, joins_tokens: bool, is_last_window: bool
    ) -> list[Output]:
        """Turn one segment's tokens into deltas. The last of them carries the segments that are complete."""
        tokens = timed.tokens
        if self._writer.params.logprobs is None:  # they were computed only to judge the attempt
            tokens = [token._replace(logprobs=None) for token in tokens]
        state = RequestState(self._writer, attempt.request.prompt.token_ids, tokens)
        deltas = state.take_deltas(joins_tokens, is_last_child=is_last_window)

        self._segments.add(attempt, timed, join_outputs(deltas), self._writer.num_held_characters)
        last = deltas[-1]
        segments = self._segments.take(is_last=last.finish_reason is not None)
        deltas[-1] = replace(last, segments=segments)
        audio_seconds = attempt.window.plan.seconds
        return [replace(delta, audio_seconds=audio_seconds) for delta in deltas]

    def _begin(self, window: _Window, request_id: int) -> None:
        if window.speech.plan.language_position is None:
            self._decode(window, request_id)
        else:
            self._detect_language(window, request_id)

    def _detect_language(self, window: _Window, request_id: int) -> None:
        plan = window.speech.plan
        request = replace(
            window.request,
            id=request_id,
            prompt=replace(window.request.prompt, token_ids=[plan.start_id]),
            max_tokens=1,
            sampling=Sampling(num_logprobs=_NUM_SCORED),
            logits_processors=LogitsProcessors(filters=(plan.language_filter, None)),
        )
        self.children[request_id] = window
        self._send(request)

    def _add_guess(self, window: _Window, token: NewToken) -> None:
        """Note a window's detected language. A rest is decoded at once, and others by `decide_languages`."""
        guess = LanguageGuess.of(token.logprobs or [], window.speech)
        window.guess = guess
        if window.depth > 0:
            if guess.is_sure:
                window.language = guess.best
            self._decode(window, next(self._new_ids))

    def _decode(self, window: _Window, request_id: int) -> None:
        """Start the window's next attempt."""
        plan = window.speech.plan
        num_failed = len(window.attempts)
        token_ids = list(window.request.prompt.token_ids)
        if plan.language_position is not None and window.language is not None:
            token_ids[plan.language_position] = window.language
        # The prompt's scores give the probability of no speech, which is the same for every attempt.
        scores_prompt = plan.is_timed and not num_failed
        request = replace(
            window.request,
            id=request_id,
            prompt=replace(window.request.prompt, token_ids=token_ids),
            sampling=_sampling_after(window.request.sampling, num_failed),
            num_prompt_logprobs=_NUM_SCORED if scores_prompt else None,
        )
        attempt = Attempt(request, window.speech, self._writer.tokenizer)
        if num_failed:
            attempt.no_speech_prob = window.attempts[0].no_speech_prob
        window.attempts.append(attempt)
        self.children[request_id] = window
        self._send(request)

    def _judge(self, window: _Window) -> None:
        """Drop the window's text, try again, or accept it, now that its latest attempt has ended."""
        attempt = window.attempts[-1]
        has_failed = window.speech.plan.is_timed and (attempt.loops or attempt.is_unlikely)
        if window.is_unclaimed:
            is_noise = has_failed or attempt.may_be_no_speech
        else:
            is_noise = attempt.may_be_no_speech and attempt.is_unlikely
        if is_noise:
            _accept(window, attempt, closed=[], cut_off=None)
            return

        if has_failed:
            if attempt.request.sampling.temperature < _MAX_TEMPERATURE:
                self._decode(window, next(self._new_ids))
                return
            attempt = _best_of(window.attempts)
        closed, cut_off = attempt.split()
        if closed:
            has_rest = self._add_rest(window, closed[-1].end, is_unclaimed=cut_off is None)
            if has_rest:
                cut_off = None  # the rest will give those words, and give them whole
        _accept(window, attempt, closed, cut_off)

    def _add_rest(self, window: _Window, start: float, is_unclaimed: bool) -> bool:
        """Decode the window again from `start` on, if enough sound is left. Return whether it is."""
        min_seconds = _MIN_UNCLAIMED_SECONDS if is_unclaimed else _MIN_REST_SECONDS
        seconds_left = window.speech.sound_end - start
        if seconds_left < min_seconds or window.depth == _MAX_RESTS:
            return False
        speech = window.speech.after(start)
        if is_unclaimed and speech.has_only_clicks:
            return False

        prompt = prompt_from(window.request.prompt, speech.start - window.speech.start)
        rest = _Window(
            request=replace(window.request, prompt=prompt),
            speech=speech,
            depth=window.depth + 1,
            is_unclaimed=is_unclaimed,
            language=window.language,
        )
        self._windows.insert(self._windows.index(window) + 1, rest)
        self._begin(rest, next(self._new_ids))
        return True


def _sampling_after(sampling: Sampling, num_failed: int) -> Sampling:
    """Return the sampling of an attempt. Each needs its tokens' logprobs, and each retry is warmer."""
    sampling = replace(sampling, num_logprobs=sampling.num_logprobs or 0)
    if not num_failed:
        return sampling
    # A greedy request has a random seed, but must give the same transcript every time.
    seed = sampling.seed if sampling.temperature else 0
    temperature = round(sampling.temperature + num_failed * _TEMPERATURE_STEP, 6)
    return replace(sampling, temperature=min(temperature, _MAX_TEMPERATURE), seed=seed ^ num_failed)


def _best_of(attempts: list[Attempt]) -> Attempt:
    """Return the likeliest attempt that does not loop, or the likeliest of all if each does."""
    without_loop = [attempt for attempt in attempts if not attempt.loops]
    return max(without_loop or attempts, key=lambda attempt: attempt.avg_logprob)


def _accept(
    window: _Window, attempt: Attempt, closed: list[TimedTokens], cut_off: TimedTokens | None
) -> None:
    """Queue the window's output. Its last token has a finish reason: `stop`, unless text is missing."""
    window.accepted = attempt
    window.output = deque(closed)
    if cut_off and cut_off.tokens:
        window.output.append(cut_off)
        if not attempt.has_end_token:  # so the last of these tokens has the finish reason
            return
    end_token = attempt.tokens[-1]
    if not attempt.has_end_token:
        end_id = window.speech.plan.end_id
        logprobs = [RankedToken(end_id, logprob=0.0, rank=1)]
        end_token = NewToken(end_token.request_id, end_id, logprobs, finish_reason="stop")
    window.output.append(TimedTokens(start=0, end=0, tokens=[end_token]))
