"""Makes a choice's output deltas from the engine core's tokens."""

from copy import copy
from dataclasses import replace

from despina.engine.chat.custom_calls import CustomCalls
from despina.engine.chat.reply_parser import ReplyParser, ReplyPlan
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.kv_offer import KVOffer
from despina.engine.outputs.output import Logprob, Output, Start, TokenLogprobs
from despina.engine.request import FinishReason, NewToken, PromptResult, RankedToken
from despina.engine.tokenization.coordinates import CoordinateDetokenizer
from despina.engine.tokenization.detokenizer import Detokenizer
from despina.engine.tokenization.stop_strings import StopStrings, mark_special_tokens, without_marks
from despina.engine.tokenization.tokenizer import Tokenizer


def decode_logprobs(ranked: list[RankedToken], tokenizer: Tokenizer) -> TokenLogprobs:
    """Give each of one position's ranked tokens its text."""
    logprobs = {}
    for token_id, logprob, rank in ranked:
        logprobs[token_id] = Logprob(logprob, rank, tokenizer.token_text(token_id))
    return logprobs


def decode_prompt_logprobs(
    scores: list[list[RankedToken]], tokenizer: Tokenizer
) -> list[TokenLogprobs | None]:
    """Return an entry for each of a prompt's tokens. Nothing predicts the first, so `scores` lacks it."""
    logprobs = [decode_logprobs(ranked, tokenizer) for ranked in scores]
    return [None, *logprobs]


class OutputWriter:
    """Makes the output deltas of one choice, across all its child requests."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.params = params
        self.coordinate_scale: float | None = None  # the prompt's
        self._index = 0

        # A stop string may hold a special token that the text leaves out. A mark then stands for it.
        stops = params.stop_strings
        self._marks: dict[int, str] = {}
        if stops and params.skip_special_tokens:
            stops, self._marks = mark_special_tokens(stops, tokenizer)
        self._stop_strings = StopStrings(stops, params.include_stop_str_in_output)

        self._detokenizer: Detokenizer | None = None  # of the current child request
        self._parser: ReplyParser | None = None
        self._follows_special = False
        self._has_met_stop_string = False
        self._num_input_tokens = 0
        self._num_output_tokens = 0
        self._num_cached_tokens = 0
        self._cumulative_logprob = 0.0
        self._cutoff_reason: FinishReason | None = None  # of the first child request that was cut short
        self._prompt_scores: list[list[RankedToken]] = []
        self._start: Start | None = None
        self._kv_offer: KVOffer | None = None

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
        """Take the output apart into text, reasoning and tool calls."""
        self._parser = ReplyParser(plan, self.tokenizer, self.params.skip_special_tokens)
        self._custom_calls = CustomCalls(plan.functions)

    def add_prompt(self, result: PromptResult) -> None:
        self._num_cached_tokens = result.num_cached_tokens
        self._prompt_scores = result.logprobs
        self._kv_offer = result.kv_offer

    def note_start(self, result: PromptResult) -> None:
        """Take the result of one of this choice's own child requests. A transcript has several."""
        if self._start:
            max_tokens = max(self._start.max_tokens, result.max_tokens)
            self._start = self._start._replace(max_tokens=max_tokens)
        else:
            self._start = Start(
                queued_time=result.queued_time,
                scheduled_time=result.scheduled_time,
                num_cached_tokens=result.num_cached_tokens,
                max_tokens=result.max_tokens,
            )

    def add(self, tokens: list[NewToken], prompt_ids: list[int], is_last_child: bool) -> Output:
        """Make one delta from `tokens` of one child request. Any after the choice's end are dropped."""
        starts_child = self._detokenizer is None
        if self._detokenizer is None:
            self._detokenizer = self._new_detokenizer(prompt_ids)
            self._num_input_tokens += len(prompt_ids)

        texts = []
        token_ids = []
        logprobs = []
        for token in tokens:
            text, finish_reason = self._decode(token, self._detokenizer, is_last_child)
            texts.append(text)
            token_ids.append(token.token_id)
            if token.logprobs:
                self._cumulative_logprob += token.logprobs[0].logprob
                logprobs.append(decode_logprobs(token.logprobs, self.tokenizer))
            if finish_reason:
                break
        if token.finish_reason:  # the child request has ended
            self._detokenizer = None

        output = Output(
            text="".join(texts),
            token_ids=token_ids,
            finish_reason=finish_reason,
            num_input_tokens=self._num_input_tokens,
            logprobs=logprobs or None,
            cumulative_logprob=self._cumulative_logprob if logprobs else None,
            index=self._index,
            stop_string=self._stop_string(),
            num_cached_tokens=self._num_cached_tokens,
            start=self._start,
        )
        if starts_child and self._index == 0 and self.params.return_token_ids:
            output = replace(output, prompt_token_ids=prompt_ids)
        if starts_child and self._index == 0 and self.params.prompt_logprobs is not None:
            prompt_logprobs = decode_prompt_logprobs(self._prompt_scores, self.tokenizer)
            output = replace(output, prompt_token_ids=prompt_ids, prompt_logprobs=prompt_logprobs)
        if finish_reason and self._kv_offer and self._index == 0:
            output = replace(output, kv_offer=self._kv_offer.to_json_data())
        if self._parser:
            return self._parsed(output, self._parser)
        return output

    def _stop_string(self) -> str:
        """Return the stop string that was found, if any, with the special tokens that its marks stand for."""
        found = self._stop_strings.found
        if not (found and self._marks):
            return found
        tokens = {ord(mark): self.tokenizer.token_text(token_id) for token_id, mark in self._marks.items()}
        return found.translate(tokens)

    def _parsed(self, output: Output, parser: ReplyParser) -> Output:
        """Move the reasoning and the tool calls out of the text of `output`."""
        finish_reason = output.finish_reason
        is_cut_off = self._has_met_stop_string or finish_reason not in (None, "stop")
        parts = parser.feed(output.text, is_last=finish_reason is not None, is_cut_off=is_cut_off)
        calls, deltas = self._custom_calls.rewrite(parts.tool_calls, parts.tool_call_deltas)
        if finish_reason == "stop" and parser.ends_with_calls:
            finish_reason = "tool_calls"
        return replace(
            output,
            text=parts.text,
            reasoning=parts.reasoning if self.params.include_reasoning else "",
            tool_calls=calls,
            tool_call_deltas=deltas,
            finish_reason=finish_reason,
        )

    def _new_detokenizer(self, prompt_ids: list[int]) -> Detokenizer:
        # A parser needs the special tokens, and drops them itself.
        skips_special = self.params.skip_special_tokens and not self._parser
        if self.coordinate_scale:
            return CoordinateDetokenizer(self.tokenizer, prompt_ids, skips_special, self.coordinate_scale)
        return Detokenizer(self.tokenizer, prompt_ids, skips_special)

    def _decode(
        self, token: NewToken, detokenizer: Detokenizer, is_last_child: bool
    ) -> tuple[str, FinishReason | None]:
        """Return the text that `token` releases, and the choice's finish reason if it ends here."""
        params = self.params
        self._num_output_tokens += 1
        finish_reason = self._finish_reason(token, is_last_child)

        is_stop_token = token.finish_reason == "stop"
        if is_stop_token and (self._parser or not params.include_stop_str_in_output):
            text = ""
        else:
            text = detokenizer.add(token.token_id)
        if self._parser:
            text = self._parser.guard(token.token_id, text)
        if token.finish_reason or finish_reason:
            text += detokenizer.flush()

        if not params.spaces_between_special_tokens:
            is_special = token.token_id in self.tokenizer.special_ids
            if is_special and self._follows_special:
                text = text.lstrip(" ")
            self._follows_special = is_special

        if params.stop and self._num_output_tokens > params.min_tokens:
            text += self._marks.get(token.token_id, "")
            text, self._has_met_stop_string = self._stop_strings.add(text, is_last=finish_reason is not None)
            if self._marks:
                text = without_marks(text)
            if self._has_met_stop_string:
                finish_reason = "stop"
        return text, finish_reason

    def _finish_reason(self, token: NewToken, is_last_child: bool) -> FinishReason | None:
        """Return the whole choice's finish reason at `token`. The request's limits span its children."""
        if token.finish_reason:
            if token.finish_reason != "stop" and self._cutoff_reason is None:
                self._cutoff_reason = token.finish_reason
            if is_last_child or token.token_id in self.params.stop_token_ids:
                return self._cutoff_reason or "stop"
        if self._num_output_tokens == self.params.max_tokens:
            return "length"
        return None
