"""A request's output, whole or as a delta, and how it is made from the engine core's tokens."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from despina.engine.chat.reply_parser import ReplyParser, ReplyPlan, ToolCall
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.request import FinishReason, NewToken, PromptResult, RankedToken
from despina.engine.tokenization.coordinates import CoordinateDetokenizer
from despina.engine.tokenization.detokenizer import Detokenizer
from despina.engine.tokenization.stop_strings import StopStrings, mark_special_tokens, without_marks
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import DespinaError


class Logprob(NamedTuple):
    logprob: float
    rank: int
    decoded_token: str


class Segment(NamedTuple):
    """A stretch of a transcript. The last four fields are those of the window that it was decoded in."""

    clip: int  # which of the request's files
    start: float  # seconds into it
    end: float
    text: str
    token_ids: list[int]
    language: str | None  # the speech's, by its English name in lower case, also in a translation
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Start(NamedTuple):
    """How a choice's first child request began. The times are on the clock of `time.monotonic`."""

    queued_time: float
    scheduled_time: float
    num_cached_tokens: int
    max_tokens: int  # the most that any one of its children may generate


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"] | None  # None until the end
    num_input_tokens: int
    logprobs: list[dict[int, Logprob]] | None = None  # for each token, if the request has `logprobs`
    cumulative_logprob: float | None = None  # likewise; of the whole output so far
    index: int = 0  # which of the `n` choices
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    num_cached_tokens: int = 0  # of the prompt
    segments: tuple[Segment, ...] = ()  # of a transcript. Each comes with its last token
    audio_seconds: float = 0.0  # of a transcript: the length of the clips, as far as they have been read
    # These two come once, in the first choice's first delta, if the request has `prompt_logprobs`.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # the first token has none
    start: Start | None = field(default=None, compare=False, repr=False)  # for the metrics


# Runs on the output thread, so it must be quick. A finish reason ends one choice; an error ends all.
OutputCallback = Callable[[Output | DespinaError], None]


def join_outputs(deltas: Sequence[Output]) -> Output:
    last = deltas[-1]
    if len(deltas) == 1:
        return last
    logprobs = None if last.logprobs is None else [one for delta in deltas for one in delta.logprobs or ()]
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=logprobs,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=tuple(call for delta in deltas for call in delta.tool_calls),
        segments=tuple(segment for delta in deltas for segment in delta.segments),
        prompt_token_ids=deltas[0].prompt_token_ids,
        prompt_logprobs=deltas[0].prompt_logprobs,
    )


class OutputWriter:
    """Makes the output deltas of one choice, across all its child requests."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.params = params
        self._index = 0
        self._follows_special = False
        self.coordinate_scale: float | None = None  # the prompt's
        stops = params.stop_strings
        self._marks = dict[int, str]()
        if stops and params.skip_special_tokens:
            stops, self._marks = mark_special_tokens(stops, tokenizer)
        self._stop_strings = StopStrings(stops, params.include_stop_str_in_output)
        self._detokenizer: Detokenizer | None = None  # of the current child request
        self._num_input_tokens = self._num_output_tokens = 0
        self._cumulative_logprob = 0.0
        self._cutoff_reason: FinishReason | None = None  # of the first child request that was cut short
        self._parser: ReplyParser | None = None
        self._num_cached_tokens = 0
        self._prompt_scores = list[list[RankedToken]]()
        self._start: Start | None = None

    def for_choice(self, index: int) -> "OutputWriter":
        """Copy this unused writer for choice `index`. The copies share their tables of stop strings."""
        writer = copy(self)
        writer._index = index
        writer._stop_strings = copy(self._stop_strings)
        return writer

    @property
    def num_held_characters(self) -> int:
        """The length of the text that is held back, since a stop string may start in it."""
        return len(without_marks(self._stop_strings.held))

    def parse_as(self, plan: ReplyPlan) -> None:
        self._parser = ReplyParser(plan, self.tokenizer, self.params.skip_special_tokens)

    def add_prompt(self, result: PromptResult) -> None:
        self._num_cached_tokens = result.num_cached_tokens
        self._prompt_scores = result.logprobs

    def note_start(self, result: PromptResult) -> None:
        """Take the result of one of this choice's own child requests. A transcript has several."""
        if self._start:
            self._start = self._start._replace(max_tokens=max(self._start.max_tokens, result.max_tokens))
        else:
            self._start = Start(
                queued_time=result.queued_time,
                scheduled_time=result.scheduled_time,
                num_cached_tokens=result.num_cached_tokens,
                max_tokens=result.max_tokens,
            )

    def add(self, tokens: list[NewToken], prompt_ids: list[int], is_last_child: bool) -> Output:
        """Make one delta from `tokens` of one child request. Any after the choice's end are dropped."""
        if (vector := tokens[0].embedding) is not None:
            text = msgspec.json.encode((vector / max(np.linalg.norm(vector), 1e-12)).tolist()).decode()
            return Output(
                text=text,
                token_ids=[],
                finish_reason="stop",
                num_input_tokens=len(prompt_ids),
                num_cached_tokens=self._num_cached_tokens,
                start=self._start,
            )
        is_first = self._detokenizer is None
        if self._detokenizer is None:
            skips = self.params.skip_special_tokens and not self._parser  # which needs them, and drops them
            self._detokenizer = (
                CoordinateDetokenizer(self.tokenizer, prompt_ids, skips, self.coordinate_scale)
                if self.coordinate_scale
                else Detokenizer(self.tokenizer, prompt_ids, skips)
            )
            self._num_input_tokens += len(prompt_ids)
        texts = []
        for token in tokens:
            text, finish_reason = self._decode(token, self._detokenizer, is_last_child)
            texts.append(text)
            if finish_reason:
                break
        if token.finish_reason:
            self._detokenizer = None
        tokens = tokens[: len(texts)]
        logprobs = [self._record_logprobs(token.logprobs) for token in tokens if token.logprobs]
        output = Output(
            text="".join(texts),
            token_ids=[token.token_id for token in tokens],
            finish_reason=finish_reason,
            num_input_tokens=self._num_input_tokens,
            logprobs=logprobs or None,
            cumulative_logprob=self._cumulative_logprob if logprobs else None,
            index=self._index,
            num_cached_tokens=self._num_cached_tokens,
            start=self._start,
        )
        if is_first and self.params.prompt_logprobs is not None and not self._index:
            scores = [None, *map(self._named, self._prompt_scores)]
            output = replace(output, prompt_token_ids=prompt_ids, prompt_logprobs=scores)
        return self._parsed(output, self._parser) if self._parser else output

    def _parsed(self, output: Output, parser: ReplyParser) -> Output:
        text, reasoning, calls = parser.feed(output.text, is_last=output.finish_reason is not None)
        reason = "tool_calls" if output.finish_reason == "stop" and parser.has_calls else output.finish_reason
        return replace(output, text=text, reasoning=reasoning, tool_calls=tuple(calls), finish_reason=reason)

    def _decode(
        self, token: NewToken, detokenizer: Detokenizer, is_last_child: bool
    ) -> tuple[str, FinishReason | None]:
        """Return the text that `token` releases, and the choice's finish reason if it ends here."""
        params = self.params
        self._num_output_tokens += 1
        finish_reason = self._finish_reason(token, is_last_child)
        is_hidden = token.finish_reason == "stop" and bool(
            self._parser or not params.include_stop_str_in_output
        )
        text = "" if is_hidden else detokenizer.add(token.token_id)
        if self._parser:
            text = self._parser.guard(token.token_id, text)
        if token.finish_reason or finish_reason:
            text += detokenizer.flush()
        if not params.spaces_between_special_tokens:
            is_special = token.token_id in self.tokenizer.special_ids
            text = text.lstrip(" ") if is_special and self._follows_special else text
            self._follows_special = is_special
        if params.stop and self._num_output_tokens > params.min_tokens:
            text += self._marks.get(token.token_id, "")
            text, stopped = self._stop_strings.add(text, is_last=finish_reason is not None)
            return without_marks(text) if self._marks else text, "stop" if stopped else finish_reason
        return text, finish_reason

    def _record_logprobs(self, ranked: list[RankedToken]) -> dict[int, Logprob]:
        self._cumulative_logprob += ranked[0].logprob
        return self._named(ranked)

    def _named(self, ranked: list[RankedToken]) -> dict[int, Logprob]:
        return {id_: Logprob(logprob, rank, self.tokenizer.token_text(id_)) for id_, logprob, rank in ranked}

    def _finish_reason(self, token: NewToken, is_last_child: bool) -> FinishReason | None:
        """Return the whole choice's finish reason at `token`. The request's limits span its children."""
        if token.finish_reason != "stop":
            self._cutoff_reason = self._cutoff_reason or token.finish_reason
        if token.finish_reason and (is_last_child or token.token_id in self.params.stop_token_ids):
            return self._cutoff_reason or "stop"
        return "length" if self._num_output_tokens == self.params.max_tokens else None
