"""/v1/audio/transcriptions."""

from collections.abc import AsyncIterator
from typing import Any

from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.triton import CallGroup, Delta, Usage

_Json = dict[str, Any]


async def _events(deltas: AsyncIterator[Delta]) -> AsyncIterator[_Json]:
    texts: list[str] = []
    usage = Usage()
    async for delta in deltas:
        usage.add(delta)
        if text := delta.text if texts else delta.text.lstrip():  # OpenAI's transcripts start with a word
            texts.append(text)
            yield {"type": "transcript.text.delta", "delta": text}
    counts = {"type": "tokens", **usage.as_json("input_tokens", "output_tokens")}
    yield {"type": "transcript.text.done", "text": "".join(texts), "usage": counts}


async def transcribe(fields: Fields, calls: CallGroup) -> _Json | str | AsyncIterator[_Json]:
    if "file" not in fields.files:
        raise ApiError(400, "`file` is required, as an uploaded file", "file")
    streams = fields.take("stream", bool, False)
    if (shape := fields.take("response_format", str, "json")) not in ("json", "text"):
        message = f"`response_format` {shape:.50} is not supported: there are no timestamps. Use json or text"
        raise ApiError(400, message, "response_format", "unsupported_parameter")
    fields.refuse("n", ["1"])  # the reply has no place for what these two would add
    fields.refuse("logprobs", [])
    inputs = {"audio": fields.files["file"], "text_input": fields.take("prompt", str, "").encode()}
    inputs |= {"stream": streams, "sampling_parameters": fields.sampling_parameters()}
    events = _events(calls.infer(fields.model, [inputs]))
    if streams:
        return events
    done = [event async for event in events][-1]
    return f"{done['text']}\n" if shape == "text" else {"text": done["text"], "usage": done["usage"]}
