"""An embedding request, and its answer: the last token's hidden state, normalised."""

from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from despina.engine.config.parsing import Count, PositiveCount
from despina.engine.frontend.output import Output
from despina.engine.inputs.prompt import ChildPrompt, Parts, PromptBuilder, RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.scheduler.request import NewToken
from despina.errors import InvalidRequest


class _Pooling(msgspec.Struct, forbid_unknown_fields=True):
    dimensions: Annotated[list[PositiveCount], Meta(min_length=1, max_length=1)] | PositiveCount | None = None


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    input: str | list[Count]
    pooling_params: _Pooling | None = None


class Embedding:
    """Takes the place of both a question's parts and its writer."""

    def __init__(self, request_json: bytes, size: int) -> None:
        self._json, self._size = request_json, size

    def parts(self, prompts: PromptBuilder, context_length: int) -> Parts:
        if len(self._json) > (limit := prompts.settings.max_text_bytes):
            raise InvalidRequest(
                f"`embedding_request` has {len(self._json)} bytes, over `max_text_bytes` of {limit}"
            )
        try:
            request = msgspec.json.decode(self._json, type=_Request, strict=False)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise InvalidRequest(f"`embedding_request` is not valid: {error}") from error
        if asked := request.pooling_params and request.pooling_params.dimensions:
            size = asked if isinstance(asked, int) else asked[0]
            if size > self._size:
                raise InvalidRequest(f"`dimensions` is {size}, but this model's vectors have {self._size}")
            self._size = size
        if not request.input:
            raise InvalidRequest("`embedding_request` has an empty `input`")
        if isinstance(request.input, str):
            yield from prompts.build(RawInput(request.input), SamplingParams(), context_length)
        else:
            yield ChildPrompt(prompts.of_tokens(request.input))

    def add(self, tokens: list[NewToken], prompt_ids: list[int], is_last_part: bool) -> Output:
        (token,) = tokens
        assert token.embedding is not None
        vector = token.embedding[: self._size]
        return Output(
            text=msgspec.json.encode((vector / max(np.linalg.norm(vector), 1e-12)).tolist()).decode(),
            token_ids=[],
            finish_reason="stop",
            num_input_tokens=len(prompt_ids),
            logprobs=None,
            cumulative_logprob=None,
        )
