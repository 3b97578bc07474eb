"""An answer, or a piece of one, and how it is made from the step loop's tokens."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from despina.engine.core.request import FinishReason, NewToken
from despina.engine.detokenizer import Detokenizer, StopStrings
from despina.engine.sampling_params import SamplingParams
from despina.engine.tokenizer import Tokenizer


class Logprob(NamedTuple):
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None until the end
    num_input_tokens: int
    logprobs: list[dict[int, Logprob]] | None  # for each token, if the request has `logprobs`
    cumulative_logprob: float | None  # likewise; of the whole answer so far
    index: int = 0  # which of the `n` choices


def join_outputs(pieces: Sequence[Output]) -> Output:
    last = pieces[-1]
    if len(pieces) == 1:
        return last
    return Output(
        text="".join(piece.text for piece in pieces),
        token_ids=[token_id for piece in pieces for token_id in piece.token_ids],
        finish_reason=last.finish_reason,
        num_input_tokens=last.num_input_tokens,
        logprobs=None
        if last.logprobs is None
        else [entry for piece in pieces for entry in piece.logprobs or ()],
        cumulative_logprob=last.cumulative_logprob,
        index=last.index,
    )


class AnswerWriter:
    """Makes one piece for each token, over all the parts of an answer."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer, self._params, self._index = tokenizer, params, 0
        self._follows_special = False
        self._stop_strings = StopStrings(params.stop_strings, params.include_stop_str_in_output)
        self._detokenizer: Detokenizer | None = None  # that of the current part
        self._num_input_tokens = self._num_output_tokens = 0
        self._cumulative_logprob = 0.0
        self._first_cut: FinishReason | None = None  # why a part did not come to its own end

    def for_choice(self, index: int) -> "AnswerWriter":
        """Before any token. The copies share their tables of stop strings."""
        writer = copy(self)
        writer._index, writer._stop_strings = index, copy(self._stop_strings)
        return writer

    def add(self, token: NewToken, prompt_ids: list[int], is_last_part: bool) -> Output:
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(self._tokenizer, prompt_ids, self._params.skip_special_tokens)
            self._num_input_tokens += len(prompt_ids)
        self._num_output_tokens += 1
        finish_reason = self._finish_reason(token, is_last_part)
        is_hidden = token.finish_reason == "stop" and not self._params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(token.token_id)
        if token.finish_reason or finish_reason:
            text, self._detokenizer = text + self._detokenizer.flush(), None
        if not self._params.spaces_between_special_tokens:
            is_special = token.token_id in self._tokenizer.special_ids
            text = text.lstrip(" ") if is_special and self._follows_special else text
            self._follows_special = is_special
        stopped = False
        if self._params.stop and self._num_output_tokens > self._params.min_tokens:
            text, stopped = self._stop_strings.add(text, is_last=finish_reason is not None)
        logprobs = None
        if token.logprobs is not None:
            self._cumulative_logprob += token.logprobs[0].logprob
            text_of = self._tokenizer.token_text
            logprobs = [{id_: Logprob(logprob, rank, text_of(id_)) for id_, logprob, rank in token.logprobs}]
        return Output(
            text=text,
            token_ids=[token.token_id],
            finish_reason="stop" if stopped else finish_reason,
            num_input_tokens=self._num_input_tokens,
            logprobs=logprobs,
            cumulative_logprob=self._cumulative_logprob if logprobs else None,
            index=self._index,
        )

    def _finish_reason(self, token: NewToken, is_last_part: bool) -> FinishReason | None:
        """That of the whole answer. The request's own limits hold across its parts."""
        if token.finish_reason != "stop":
            self._first_cut = self._first_cut or token.finish_reason
        if token.finish_reason and (is_last_part or token.token_id in self._params.stop_token_ids):
            return self._first_cut or "stop"
        return "length" if self._num_output_tokens == self._params.max_tokens else None
