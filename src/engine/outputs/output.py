"""A request's output, whole or as a delta."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from despina.engine.chat.tool_call import ToolCall, ToolCallDelta
from despina.engine.request import FinishReason
from despina.errors import DespinaError


class Logprob(NamedTuple):
    """How likely a token is at one position. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


TokenLogprobs = dict[int, Logprob]  # by token id: the chosen token, and then the likeliest ones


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


class Pooled(NamedTuple):
    """A request's vectors or scores. It has a result for each input, and for each page of a PDF."""

    task: str
    rows: np.ndarray  # float32 [rows, size], of one result after another
    row_counts: np.ndarray  # uint32 [results], as are the next two
    input_indices: np.ndarray
    token_counts: np.ndarray
    labels: tuple[str, ...]  # of a classifier's columns
    has_vllm_form: bool  # it is one vector, which the client wants as JSON

    @property
    def num_bytes(self) -> int:
        return self.rows.nbytes + self.row_counts.nbytes + self.input_indices.nbytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """One choice's output, or a delta of it. `declarations.py` says how each field is sent and joined."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"] | None  # None until the end
    num_input_tokens: int
    logprobs: list[TokenLogprobs] | None = None  # for each token, if the request has `logprobs`
    cumulative_logprob: float | None = None  # likewise; of the whole output so far
    index: int = 0  # which of the `n` choices
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each comes whole, once it has ended or is cut off
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()  # the same calls, as they are written
    stop_string: str = ""  # that has ended the output
    num_cached_tokens: int = 0  # of the prompt
    segments: tuple[Segment, ...] = ()  # of a transcript. Each comes with its last token
    audio_seconds: float = 0.0  # of a transcript: the length of the clips, as far as they have been read

    # These come once, in the first choice's first delta, if the request has `prompt_logprobs`.
    prompt_token_ids: list[int] | None = None  # also with `return_token_ids`
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # the first token has none

    # Only the server uses these.
    # With `offers_kv`, as plain JSON data. It is None if the prompt fills no block that could be reused.
    kv_offer: dict[str, Any] | None = field(default=None, repr=False)
    pooled: Pooled | None = field(default=None, repr=False)
    answer: Any = field(default=None, repr=False)  # to a `tokenizer_request` or a control message
    prompt_logprobs_json: bytes | None = field(default=None, repr=False)  # see `encode_large_parts`
    pooled_json: bytes | None = field(default=None, repr=False)  # likewise
    start: Start | None = field(default=None, compare=False, repr=False)  # for the metrics


# It runs on the output thread, so it must be quick. A finish reason ends one choice, and an error ends all.
OutputCallback = Callable[[Output | DespinaError], None]


def answer_output(answer: Any) -> Output:
    """Return the one output of a request that generates nothing. `answer` is anything that JSON can hold."""
    return Output(text="", token_ids=[], finish_reason="stop", num_input_tokens=0, answer=answer)
