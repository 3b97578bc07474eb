"""Decodes one choice of a transcription, window by window, as Whisper was trained to run.

Windows run side by side. Each has its language detected, and is decoded until an attempt passes. If its
text ends before its speech, the rest becomes a window of its own. Only an accepted attempt is output.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from despina.engine.models.native.whisper import prompt_from
from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.output import Output
from despina.engine.outputs.request_state import RequestState
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import LogitsProcessors, NewToken, PromptResult, RankedToken, Request, Sampling
from despina.engine.transcription.language import LanguageGuess, choose_language
from despina.engine.transcription.segments import SegmentWriter
from despina.engine.transcription.speech_window import SpeechWindow
from despina.engine.transcription.window_decoding import Attempt, TimedTokens

_TEMPERATURE_STEP = 0.2  # for each retry, up to 1
_NUM_SCORED = 20  # of the tokens that may follow the start token: the languages, and the no-speech token
_MIN_REST_SECONDS = 0.3  # up to the last sound, where the model says that speech goes on
_MIN_UNCLAIMED_SECONDS = 2.0  # the same, where it says that there is no more
_MAX_RESTS = 10  # of one window


@dataclass(eq=False)
class _Window:
    request: Request  # which its children are made from
    speech: SpeechWindow
    depth: int = 0  # how many rests lie between it and a window of the recording
    is_unclaimed: bool = False  # a rest in which only its loudness suggests speech
    guess: LanguageGuess | None = None
    language: int | None = None  # that it is decoded in. A rest starts with its window's
    attempts: list[Attempt] = field(default_factory=list)
    accepted: Attempt | None = None
    output: deque[TimedTokens] = field(default_factory=deque)  # not yet delivered; the last ends the window


class Transcript:
    def __init__(self, writer: OutputWriter, new_ids: Iterator[int], send: Callable[[Request], None]) -> None:
        self._writer = writer
        self._new_ids = new_ids
        self._send = send
        self._windows: deque[_Window] = deque()  # not yet delivered, in order
        self._undecided: deque[_Window] = deque()  # the recording's windows that have no language yet
        self._languages: dict[int, int] = {}  # by clip, as of its last decided window
        self.children: dict[int, _Window] = {}  # the running ones, by request id
        self.has_all_windows = False
        self._segments = SegmentWriter()

    @property
    def num_open(self) -> int:
        return sum(not window.depth for window in self._windows)

    def add_window(self, request: Request, speech: SpeechWindow) -> None:
        self._windows.append(window := _Window(request, speech))
        if speech.plan.language_position is not None:
            self._undecided.append(window)
        self._begin(window, request.id)  # under this id, whose first token releases the window's features

    def add_prompt(self, result: PromptResult) -> None:
        self._writer.note_start(result)
        if (attempts := self.children[result.request_id].attempts) and result.logprobs:
            attempts[-1].add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        window = self.children.pop(request_id) if tokens[-1].finish_reason else self.children[request_id]
        if window.attempts:
            window.attempts[-1].tokens += tokens
            if tokens[-1].finish_reason:
                self._judge(window)
            return
        window.guess = guess = LanguageGuess.of(tokens[0].logprobs or [], window.speech)
        if window.depth:
            window.language = guess.best if guess.is_sure else window.language
            self._decode(window, next(self._new_ids))

    def decide_languages(self) -> None:
        """Start the windows whose language is now known."""
        while self._undecided:
            clip = self._undecided[0].speech.clip
            guesses = [window.guess for window in self._undecided if window.speech.clip == clip]
            guesses += [None] * (len(guesses) == len(self._undecided) and not self.has_all_windows)
            if (language := choose_language(guesses, self._languages.get(clip))) is None:
                return
            window = self._undecided.popleft()
            window.language = self._languages[clip] = language
            self._decode(window, next(self._new_ids))

    def take_deltas(self, joins_tokens: bool) -> Iterator[Output]:
        """Yield the deltas of the accepted windows that are next in order. Stop at a finish reason."""
        while self._windows and (attempt := (window := self._windows[0]).accepted):
            is_last = len(self._windows) == 1
            if is_last and len(window.output) == 1 and not self.has_all_windows:
                return  # whether its last token also ends the transcript is not known yet
            timed = window.output.popleft()
            if not window.output:
                self._windows.popleft()
            state = RequestState(self._writer, attempt.request.prompt.token_ids, self._as_asked(timed.tokens))
            deltas = state.take_deltas(joins_tokens, is_last)
            self._segments.add(attempt, timed, join_outputs(deltas), self._writer.num_held_characters)
            deltas[-1] = replace(
                deltas[-1], segments=self._segments.take(deltas[-1].finish_reason is not None)
            )
            yield from (replace(delta, audio_seconds=window.speech.plan.seconds) for delta in deltas)
            if deltas[-1].finish_reason:
                return

    def _begin(self, window: _Window, request_id: int) -> None:
        if (plan := window.speech.plan).language_position is None:
            return self._decode(window, request_id)
        detection = replace(
            window.request,
            id=request_id,
            prompt=replace(window.request.prompt, token_ids=[plan.start_id]),
            max_tokens=1,
            sampling=Sampling(num_logprobs=_NUM_SCORED),
            logits_processors=LogitsProcessors((plan.language_filter, None)),
        )
        self.children[request_id] = window
        self._send(detection)

    def _decode(self, window: _Window, request_id: int) -> None:
        request = window.request
        plan = window.speech.plan
        num_failed = len(window.attempts)
        token_ids = list(request.prompt.token_ids)
        sampling = request.sampling
        if plan.language_position is not None and window.language is not None:
            token_ids[plan.language_position] = window.language
        if num_failed:  # a greedy request gives the same transcript every time
            seed = (sampling.seed if sampling.temperature else 0) ^ num_failed
            temperature = min(round(sampling.temperature + num_failed * _TEMPERATURE_STEP, 6), 1.0)
            sampling = replace(sampling, temperature=temperature, seed=seed)
        request = replace(
            request,
            id=request_id,
            prompt=replace(request.prompt, token_ids=token_ids),
            sampling=replace(sampling, num_logprobs=sampling.num_logprobs or 0),
            num_prompt_logprobs=_NUM_SCORED if plan.is_timed and not num_failed else None,
        )
        attempt = Attempt(request, window.speech, self._writer.tokenizer)
        attempt.no_speech_prob = window.attempts[0].no_speech_prob if num_failed else 0.0
        window.attempts.append(attempt)
        self.children[request_id] = window
        self._send(request)

    def _judge(self, window: _Window) -> None:
        attempt = window.attempts[-1]
        has_failed = window.speech.plan.is_timed and (attempt.loops or attempt.is_unlikely)
        if window.is_unclaimed:
            is_speech = not (has_failed or attempt.may_be_no_speech)
        else:
            is_speech = not (attempt.may_be_no_speech and attempt.is_unlikely)
        if not is_speech:
            self._accept(window, attempt, [], None)
        elif has_failed and attempt.request.sampling.temperature < 1:
            self._decode(window, next(self._new_ids))
        else:
            if has_failed:
                attempt = max(window.attempts, key=lambda one: (not one.loops, one.avg_logprob))
            closed, cut_off = attempt.split()
            if closed and self._add_rest(window, closed[-1].end, is_unclaimed=cut_off is None):
                cut_off = None  # the rest has its words, and all of them
            self._accept(window, attempt, closed, cut_off)

    def _add_rest(self, window: _Window, start: float, is_unclaimed: bool) -> bool:
        """Decode the window again from `start` on, if enough sound is left. Return whether it is."""
        least = _MIN_UNCLAIMED_SECONDS if is_unclaimed else _MIN_REST_SECONDS
        speech = window.speech.after(start)
        is_click = is_unclaimed and speech.has_only_clicks
        if window.speech.sound_end - start < least or is_click or window.depth == _MAX_RESTS:
            return False
        prompt = prompt_from(window.request.prompt, speech.start - window.speech.start)
        request = replace(window.request, prompt=prompt)
        rest = _Window(request, speech, window.depth + 1, is_unclaimed, language=window.language)
        self._windows.insert(self._windows.index(window) + 1, rest)
        self._begin(rest, next(self._new_ids))
        return True

    def _accept(
        self, window: _Window, attempt: Attempt, closed: list[TimedTokens], cut_off: TimedTokens | None
    ) -> None:
        """Queue the window's output. Its last token has a finish reason: `stop`, unless text is missing."""
        last = attempt.tokens[-1]
        end_id = window.speech.plan.end_id
        window.accepted = attempt
        window.output = deque(closed + ([cut_off] if cut_off and cut_off.tokens else []))
        if (last.token_id, last.finish_reason) != (end_id, "stop"):
            if cut_off and cut_off.tokens:  # which end with `last`
                return
            last = NewToken(last.request_id, end_id, [RankedToken(end_id, 0.0, 1)], "stop")
        window.output.append(TimedTokens(0, 0, [last]))

    def _as_asked(self, tokens: list[NewToken]) -> list[NewToken]:
        is_asked = self._writer.params.logprobs is not None
        return tokens if is_asked else [token._replace(logprobs=None) for token in tokens]
