"""Reads the `embedding_request` input."""

from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from despina.engine.config.parsing import Count, PositiveCount
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.errors import InvalidRequest, describe_bad_json

_CountInList = Annotated[list[PositiveCount], Meta(min_length=1, max_length=1)]


class _Pooling(msgspec.Struct, forbid_unknown_fields=True):
    dimensions: _CountInList | PositiveCount | None = None


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    input: str | list[Count]
    pooling_params: _Pooling | None = None


def embedding_prompt(data: bytes, prompts: PromptBuilder, max_size: int, context_length: int) -> ChildPrompt:
    """Build the prompt of the JSON in `data`, for a model whose vectors have `max_size` dimensions."""
    if prompts.transcribes:
        raise InvalidRequest("this model transcribes speech, and makes no embeddings")
    request = _read_request(data, prompts.settings.max_text_bytes)
    size = _dimensions(request) or max_size
    if size > max_size:
        raise InvalidRequest(f"`dimensions` is {size}, but this model's vectors have {max_size}")
    if not request.input:
        raise InvalidRequest("`embedding_request` has an empty `input`")
    if isinstance(request.input, list):
        return ChildPrompt(prompts.of_tokens(request.input), embedding_size=size)
    (child,) = prompts.build(RawInput(request.input), SamplingParams(), context_length)
    return replace(child, embedding_size=size)


def _read_request(data: bytes, max_bytes: int) -> _Request:
    if len(data) > max_bytes:
        raise InvalidRequest(
            f"`embedding_request` has {len(data)} bytes, over `max_text_bytes` of {max_bytes}"
        )
    try:
        return msgspec.json.decode(data, type=_Request, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(f"`embedding_request` is not valid: {describe_bad_json(error, data)}") from error


def _dimensions(request: _Request) -> int | None:
    if request.pooling_params is None:
        return None
    dimensions = request.pooling_params.dimensions
    if isinstance(dimensions, list):
        return dimensions[0]
    return dimensions
