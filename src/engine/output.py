"""An answer, or a piece of one, and how it is made from the step loop's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from despina.engine.core.request import FinishReason, NewToken, Request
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


def join_outputs(pieces: Sequence[Output]) -> Output:
    last = pieces[-1]
    return Output(
        text="".join(piece.text for piece in pieces),
        token_ids=[token_id for piece in pieces for token_id in piece.token_ids],
        finish_reason=last.finish_reason,
        num_input_tokens=last.num_input_tokens,
        logprobs=None
        if last.logprobs is None
        else [entry for piece in pieces for entry in piece.logprobs or ()],
        cumulative_logprob=last.cumulative_logprob,
    )


class AnswerWriter:
    """Makes one piece for each of a request's tokens."""

    def __init__(self, tokenizer: Tokenizer, request: Request, params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._num_input_tokens = len(request.prompt.token_ids)
        self._keeps_stop = params.include_stop_str_in_output
        self._detokenizer = Detokenizer(tokenizer, request.prompt.token_ids, params.skip_special_tokens)
        self._stop_strings = StopStrings(params.stop_strings, params.include_stop_str_in_output)
        self._cumulative_logprob = 0.0

    def add(self, token: NewToken) -> Output:
        is_last = token.finish_reason is not None
        is_hidden = token.finish_reason == "stop" and not self._keeps_stop
        text = "" if is_hidden else self._detokenizer.add(token.token_id)
        text, stopped = self._stop_strings.add(text + self._detokenizer.flush() if is_last else text, is_last)
        logprobs = None
        if token.logprobs is not None:
            self._cumulative_logprob += token.logprobs[0].logprob
            text_of = self._tokenizer.token_text
            logprobs = [{id_: Logprob(logprob, rank, text_of(id_)) for id_, logprob, rank in token.logprobs}]
        return Output(
            text=text,
            token_ids=[token.token_id],
            finish_reason="stop" if stopped else token.finish_reason,
            num_input_tokens=self._num_input_tokens,
            logprobs=logprobs,
            cumulative_logprob=self._cumulative_logprob if logprobs else None,
        )
