"""/v1/chat/completions and /v1/completions."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.gateway.errors import ApiError
from despina.gateway.fields import MAX_INPUTS, Fields
from despina.gateway.logprobs import TextLogprobs, chat_logprobs
from despina.gateway.triton import CallGroup, Delta, Inputs, Usage

_Json = dict[str, Any]
_Prompts = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class _Schema(msgspec.Struct):
    schema: msgspec.Raw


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
    return (content if isinstance(content, str) else "".join(part.text for part in content))[:100_000] or None


def _structured_outputs(fields: Fields) -> _Json | None:
    wanted = fields.take("response_format", _ResponseFormat, None)
    if wanted is None or wanted.type == "text":
        return None
    if fields.take("structured_outputs", msgspec.Raw, None):
        raise ApiError(400, "give `response_format` or `structured_outputs`, not both", "response_format")
    return {"json": wanted.json_schema.schema} if wanted.json_schema else {"json_object": True}


class _Completion:
    """The logic that the two routes share. Its constructor consumes all the remaining `fields`."""

    def __init__(self, fields: Fields, id_prefix: str, num_logprobs: int | None) -> None:
        self._model, self.streams = fields.take("model", str), fields.take("stream", bool, False)
        self._options = fields.take("stream_options", _StreamOptions, _StreamOptions())
        parameters = fields.sampling_parameters(
            logprobs=num_logprobs,
            max_tokens=fields.take("max_completion_tokens", Annotated[int, Meta(ge=1)], None),
            structured_outputs=_structured_outputs(fields),
            prediction=_prediction(fields),
        )
        self._inputs = {
            "sampling_parameters": parameters,
            "stream": self.streams,
            "return_logprobs": num_logprobs is not None,
        }
        self._head = {"id": id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": self._model}
        self._usage = Usage()

    async def reply(
        self, calls: CallGroup, requests: list[Inputs], kind: str, content: Callable[[Delta], _Json]
    ) -> _Json | AsyncIterator[_Json]:
        deltas = calls.infer(self._model, [{**self._inputs, **request} for request in requests])
        choices, head = self._choices(deltas, content), self._head | {"object": kind}
        if self.streams:
            return self._chunks(head, choices)
        ordered = sorted([choice async for choice in choices], key=lambda choice: choice["index"])
        return head | {"choices": ordered, "usage": self._usage_so_far()}

    async def _choices(
        self, deltas: AsyncIterator[Delta], content: Callable[[Delta], _Json]
    ) -> AsyncIterator[_Json]:
        async for delta in deltas:
            if delta.num_output_tokens:  # otherwise the response is another choice's
                self._usage.add(delta)
                yield {"index": delta.choice_index, **content(delta), "finish_reason": delta.finish_reason}

    async def _chunks(self, head: _Json, choices: AsyncIterator[_Json]) -> AsyncIterator[_Json]:
        async for choice in choices:
            usage = self._usage_so_far() if self._options.continuous_usage_stats else None
            yield head | {"choices": [choice], "usage": usage}
        if self._options.include_usage:
            yield head | {"choices": [], "usage": self._usage_so_far()}

    def _usage_so_far(self) -> _Json:
        return self._usage.as_json("prompt_tokens", "completion_tokens")


async def complete_chat(fields: Fields, calls: CallGroup) -> _Json | AsyncIterator[_Json]:
    messages = bytes(fields.take("messages", msgspec.Raw))
    fields.refuse("echo", [False])
    shows_logprobs = fields.take("logprobs", bool, False)
    num_top = fields.take("top_logprobs", Annotated[int, Meta(ge=0, le=20)], 0)
    if num_top and not shows_logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    completion = _Completion(fields, "chatcmpl-", num_top if shows_logprobs else None)
    begun: set[int] = set()

    def content(delta: Delta) -> _Json:
        message = {"content": delta.text} | ({} if delta.choice_index in begun else {"role": "assistant"})
        begun.add(delta.choice_index)
        logprobs = chat_logprobs(delta.logprobs, num_top) if delta.logprobs else None
        return {"delta" if completion.streams else "message": message, "logprobs": logprobs}

    kind = "chat.completion.chunk" if completion.streams else "chat.completion"
    return await completion.reply(calls, [{"messages": messages}], kind, content)


async def complete_text(fields: Fields, calls: CallGroup) -> _Json | AsyncIterator[_Json]:
    prompt = fields.take("prompt", _Prompts)
    prompts = [prompt] if isinstance(prompt, str) else prompt
    if not all(isinstance(one, str) for one in prompts):
        raise ApiError(400, "token ids in `prompt` are not supported: send text", "prompt")
    if len(prompts) > MAX_INPUTS:
        raise ApiError(400, f"`prompt` has {len(prompts)} items, over the limit of {MAX_INPUTS}", "prompt")
    echoes, num_logprobs = fields.take("echo", bool, False), fields.take("logprobs", int, None)
    if echoes and num_logprobs is not None:
        raise ApiError(400, "`echo` with `logprobs` is not supported: a prompt's tokens have none", "echo")
    begun: dict[int, TextLogprobs] = {}  # by choice

    def content(delta: Delta) -> _Json:
        prompt, is_first = prompts[delta.prompt_index], delta.choice_index not in begun
        if is_first:
            begun[delta.choice_index] = TextLogprobs(len(prompt))
        echo = prompt if echoes and is_first else ""
        logprobs = begun[delta.choice_index].add(delta.logprobs) if delta.logprobs else None
        return {"text": echo + delta.text, "logprobs": logprobs}

    requests: list[Inputs] = [{"text_input": one.encode()} for one in prompts]
    completion = _Completion(fields, "cmpl-", num_logprobs)
    return await completion.reply(calls, requests, "text_completion", content)
