"""/v1/chat/completions: translates its request, and writes its choices."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.chat_events import Part, PartBegan, PartGrew, PartSplitter
from despina.gateway.chat_request import ChatRequest, take_include_reasoning
from despina.gateway.chat_tools import translate_tools
from despina.gateway.choices import Completion, Reply, num_prompt_logprobs
from despina.gateway.deltas import Delta
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.places import Places

_Json = dict[str, Any]


def _text_key(call: Part) -> str:
    return "input" if call.tool.is_custom else "arguments"


class _ChoiceWriter:
    """Writes one choice's whole message, or its part of each chunk."""

    def __init__(self, splitter: PartSplitter, streams: bool) -> None:
        self._splitter = splitter
        self._streams = streams
        self._has_begun = False
        self._call_index = -1  # of the latest call

    def message(self, delta: Delta) -> _Json:
        texts = {"text": "", "reasoning": ""}
        calls: dict[int, _Json] = {}  # by index
        for event in self._splitter.add(delta):
            match event:
                case PartGrew(Part(kind="call") as part, text):
                    call = calls.setdefault(self._call_index, {part.tool.kind: {_text_key(part): ""}})
                    call[part.tool.kind][_text_key(part)] += text
                case PartGrew(part, text):
                    texts[part.kind] += text
                case PartBegan(Part(kind="call") as part):
                    self._call_index += 1
                    named = {"name": part.tool.flat_name, _text_key(part): ""}
                    calls[self._call_index] = {
                        "id": part.call_id,
                        "type": part.tool.kind,
                        part.tool.kind: named,
                    }

        message: _Json = {"content": texts["text"]}
        if not self._has_begun:
            self._has_begun = True
            message["role"] = "assistant"
        if texts["reasoning"]:
            # Under vLLM's name, and under the one that it had and many clients still read.
            message |= {"reasoning": texts["reasoning"], "reasoning_content": texts["reasoning"]}
        if calls:
            numbered = [{"index": index, **call} if self._streams else call for index, call in calls.items()]
            message |= {"content": texts["text"] or None, "tool_calls": numbered}
        return message


class _ChatWriter:
    """Writes the choices of a reply."""

    def __init__(self, request: ChatRequest, completion: Completion, num_top: int) -> None:
        self._request = request
        self._completion = completion
        self._num_top = num_top
        self._choices: dict[int, _ChoiceWriter] = {}  # by index, once it has begun
        self._of_prompt: _Json = {}  # what goes beside the choices, and has not been sent

    async def content(self, delta: Delta) -> _Json:
        completion = self._completion
        if delta.choice_index not in self._choices:
            splitter = self._request.new_splitter()
            self._choices[delta.choice_index] = _ChoiceWriter(splitter, completion.streams)
        if delta.prompt_logprobs:
            self._of_prompt["prompt_logprobs"] = await completion.logprobs.of_prompt(delta.prompt_logprobs)
        if delta.input_token_ids:
            self._of_prompt["prompt_token_ids"] = msgspec.Raw(delta.input_token_ids)

        message_key = "delta" if completion.streams else "message"
        choice: _Json = {message_key: self._choices[delta.choice_index].message(delta), "logprobs": None}
        if delta.logprobs:
            choice["logprobs"] = await completion.logprobs.of_chat(delta.logprobs, self._num_top)
        if completion.shows_token_ids:
            choice["token_ids"] = delta.output_token_ids
        return choice

    def with_prompt(self, reply: _Json) -> _Json:
        """Add to a reply, or to a chunk, what has come about the prompt."""
        reply |= self._of_prompt
        self._of_prompt.clear()
        return reply


async def complete_chat(fields: Fields, calls: CallGroup) -> Reply:
    """Serve /v1/chat/completions."""
    messages = bytes(fields.take("messages", msgspec.Raw))
    fields.refuse("echo", [False], "put your last message before the reply yourself")
    fields.take("store", bool, default=False)  # as in vLLM, it stores nothing
    toolbox = translate_tools(fields)
    calls.places = Places(tools=toolbox.places)
    num_scores = num_prompt_logprobs(fields)
    shows_reasoning = take_include_reasoning(fields)
    shows_logprobs = fields.take("logprobs", bool, default=False)
    num_top = fields.take("top_logprobs", Annotated[int, Meta(ge=0, le=20)], 0)
    if num_top and not shows_logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")

    completion = Completion(fields, num_top if shows_logprobs else None)
    request = ChatRequest(fields.model, messages, completion.parameters, toolbox, shows_reasoning)
    if num_scores is not None and len(messages) * (num_scores + 1) > limits.LOGPROBS.most:
        num_tokens = await request.count_tokens(calls)
        limits.LOGPROBS.check(num_tokens * (num_scores + 1), "prompt_logprobs")

    writer = _ChatWriter(request, completion, num_top)
    kind = "chat.completion.chunk" if completion.streams else "chat.completion"
    reply = await completion.reply(calls, [{"messages": messages}], "chatcmpl-", kind, writer.content)
    if isinstance(reply, AsyncIterator):
        return (writer.with_prompt(chunk) async for chunk in reply)
    return writer.with_prompt(reply)
