"""What /v1/chat/completions and /v1/completions share: their options, and a reply that is made of choices."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.deltas import Delta, Usage, WholeChoice
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.logprobs import LogprobWriter
from despina.gateway.triton import Inputs

_Json = dict[str, Any]
_Content = Callable[[Delta], Awaitable[_Json]]  # writes a choice, or a chunk's part of one
Reply = _Json | AsyncIterator[_Json]

_LONG_OUTPUT_TOKENS = 1 << 17  # what is assumed of an output with no `max_tokens`
_MOST_PREDICTED_CHARACTERS = 100_000


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class _Schema(msgspec.Struct):
    schema: msgspec.Raw
    strict: bool | None = None


class _ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` and the key `json_schema` go together")


class _TextPart(msgspec.Struct):
    text: str


class _Prediction(msgspec.Struct):
    content: str | list[_TextPart] = ""


def _prediction(fields: Fields) -> str | None:
    """Return the predicted text. It is only a hint, so it is cut to fit among the sampling parameters."""
    content = fields.take("prediction", _Prediction, _Prediction()).content
    if isinstance(content, list):
        content = "".join(part.text for part in content)
    return content[:_MOST_PREDICTED_CHARACTERS] or None


def _structured_outputs(fields: Fields) -> _Json | None:
    wanted = fields.take("response_format", _ResponseFormat, None)
    if wanted is None or wanted.type == "text":
        return None
    if fields.take("structured_outputs", msgspec.Raw, None):
        raise ApiError(400, "give `response_format` or `structured_outputs`, not both", "response_format")
    if wanted.json_schema is None:
        return {"json_object": True}
    return {"json": wanted.json_schema.schema, "strict": bool(wanted.json_schema.strict)}


def num_prompt_logprobs(fields: Fields) -> int | None:
    """Return `prompt_logprobs`, and leave it among the fields."""
    count = fields.look("prompt_logprobs", int, None)
    if count is not None and fields.look("stream", bool, default=False):
        raise ApiError(400, "`prompt_logprobs` cannot be streamed", "prompt_logprobs")
    return count


class Completion:
    """One request to either route. Its constructor consumes all the remaining `fields`."""

    def __init__(self, fields: Fields, num_logprobs: int | None, generates: bool = True) -> None:
        """Unless it `generates`, the one token that the backend must make is dropped."""
        self.streams: bool = fields.take("stream", bool, default=False)
        self.num_choices: int = fields.look("n", int, 1)  # for each prompt
        self.shows_token_ids: bool = fields.look("return_token_ids", bool, default=False)
        self.logprobs = LogprobWriter(
            shows_ids=fields.take("return_tokens_as_token_ids", bool, default=False)
        )
        self._model = fields.model
        self._model_name = fields.model_name
        self._generates = generates
        self._options = fields.take("stream_options", _StreamOptions, _StreamOptions())
        self._usage = Usage()

        max_tokens = fields.take("max_completion_tokens", Annotated[int, Meta(ge=1)], None)
        self._most_tokens: int = (
            max_tokens or fields.look("max_tokens", int | None, None) or _LONG_OUTPUT_TOKENS
        )
        self._logprobs_per_token = 0 if num_logprobs is None else num_logprobs + 1
        self.parameters = fields.sampling_parameters(
            logprobs=num_logprobs,
            max_tokens=max_tokens,
            structured_outputs=_structured_outputs(fields),
            prediction=_prediction(fields),
        )

    async def reply(
        self, calls: CallGroup, requests: list[Inputs], id_prefix: str, kind: str, content: _Content
    ) -> Reply:
        if len(requests) > 1:  # each open call holds a copy
            limits.SHARED_PARAMETER_BYTES.check(len(self.parameters))
        common: Inputs = {
            "sampling_parameters": self.parameters,
            # What may be too large comes in pieces, so that it can be stopped at the limit.
            "stream": self.streams or self._may_have_too_many_logprobs(len(requests)),
            "return_logprobs": self._logprobs_per_token > 0,
        }
        deltas = self._counted(calls.infer(self._model, [{**common, **request} for request in requests]))
        head = {
            "id": id_prefix + calls.exchange.request_id,
            "created": int(time.time()),
            "model": self._model_name,
            "object": kind,
        }
        if self.streams:
            return self._chunks(head, deltas, content)
        choices = await _written(await self._joined(deltas), content)
        return head | {"choices": choices, "usage": self._usage_so_far()}

    def _may_have_too_many_logprobs(self, num_prompts: int) -> bool:
        most_tokens = num_prompts * self.num_choices * self._most_tokens
        return most_tokens * self._logprobs_per_token > limits.LOGPROBS.most

    async def _counted(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[Delta]:
        async for delta in deltas:
            if not delta.num_output_tokens:  # the response is another choice's
                continue
            shown = delta
            if not self._generates:
                shown = delta._replace(
                    text="", logprobs=None, finish_reason="length", num_output_tokens=0, output_token_ids=()
                )
            self._usage.add(shown)
            yield shown

    async def _joined(self, deltas: AsyncIterator[Delta]) -> dict[int, WholeChoice]:
        choices: dict[int, WholeChoice] = {}
        text_size = limits.Budget(limits.REPLY_BYTES)
        async for delta in deltas:
            limits.LOGPROBS.check(self._usage.num_output_tokens * self._logprobs_per_token)
            text_size.spend(delta.num_characters)
            if delta.choice_index not in choices:
                choices[delta.choice_index] = WholeChoice()
            choices[delta.choice_index].add(delta)
        return choices

    async def _chunks(
        self, head: _Json, deltas: AsyncIterator[Delta], content: _Content
    ) -> AsyncIterator[_Json]:
        async for delta in deltas:
            choice = {
                "index": delta.choice_index,
                **await content(delta),
                "finish_reason": delta.finish_reason,
            }
            usage = self._usage_so_far() if self._options.continuous_usage_stats else None
            yield head | {"choices": [choice], "usage": usage}
        if self._options.include_usage:
            yield head | {"choices": [], "usage": self._usage_so_far()}

    def _usage_so_far(self) -> _Json:
        details = {"prompt_tokens_details": {"cached_tokens": self._usage.num_cached_tokens}}
        return {**self._usage.as_json("prompt_tokens", "completion_tokens"), **details}


async def _written(choices: dict[int, WholeChoice], content: _Content) -> list[msgspec.Raw]:
    """Return the JSON of each choice, in order. It empties `choices` as it goes, to free their memory."""
    written = []
    size = limits.Budget(limits.REPLY_BYTES)
    pacer = limits.Pacer()
    for index in sorted(choices):
        delta = choices.pop(index).as_delta()
        choice = {"index": index, **await content(delta), "finish_reason": delta.finish_reason}
        data = msgspec.json.encode(choice)
        size.spend(len(data))
        written.append(msgspec.Raw(data))
        await pacer.after(4 + len(data) // 1024)
    return written
