"""/v1/embeddings, and vLLM's /pooling and /classify."""

import contextlib
import json
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.responses import Response

from despina.gateway.calls import CallGroup
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.openai_tokens import may_be_openais, read_openai_tokens
from despina.gateway.pooling_calls import PoolingCalls, Result
from despina.gateway.pooling_inputs import Entries, take_inputs
from despina.gateway.token_probe import TokenProbe
from despina.gateway.vectors import Encoding, VectorWriter, take_encoding

Dimensions = Annotated[int, Meta(ge=1)]
# The checkpoint's prompt for each `input_type` of Cohere's, Voyage's and NVIDIA's clients.
PROMPT_OF_INPUT_TYPE = {"search_query": "query", "search_document": "document", "passage": "document"}

_Task = Literal["embed", "classify", "token_embed", "token_classify"]


def list_reply(prefix: str, fields: Fields, calls: CallGroup, data: list[Any]) -> dict[str, Any]:
    """Return the reply that holds `data`, and whose id starts with `prefix`."""
    return {
        "id": f"{prefix}-{calls.exchange.request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": fields.model_name,
        "data": data,
        "usage": calls.exchange.usage.as_json("prompt_tokens"),
    }


async def _take_request(fields: Fields, calls: CallGroup, task: str | None) -> tuple[PoolingCalls, Entries]:
    inputs = await take_inputs(fields)
    pooling = PoolingCalls(fields, calls, task)
    pooling.options["add_special_tokens"] = fields.take("add_special_tokens", bool, None)
    pooling.options["prompt"] = fields.take("prompt", str, None)
    pooling.options["prompt_name"] = fields.take("prompt_name", str, None)
    input_type = fields.take("input_type", str, None)
    if input_type is not None:
        if pooling.options["prompt_name"] is not None:
            raise ApiError(400, "give only one of `input_type` and `prompt_name`", "input_type")
        pooling.options["prompt_name"] = PROMPT_OF_INPUT_TYPE.get(input_type, input_type)
        pooling.wording["`prompt_name`"] = "`input_type`"
    pooling.pooling_params["dimensions"] = fields.take("dimensions", Dimensions, None)
    return pooling, inputs


def _has_row_per_token(pooling: PoolingCalls) -> bool:
    return pooling.task in ("token_embed", "token_classify")


async def _written_results(
    pooling: PoolingCalls, inputs: Entries, encoding: Encoding
) -> list[tuple[dict[str, Any], bytes]]:
    """Return what describes each result, and its values. Each call's arrays are freed once written."""
    writer = VectorWriter()
    written = []
    async with contextlib.aclosing(pooling.results(inputs)) as parts:
        async for results in parts:
            is_flat = not _has_row_per_token(pooling)
            values = await writer.write([result.rows for result in results], encoding, is_flat)
            for result, value in zip(results, values, strict=True):
                written.append((_description(result, encoding, is_flat), value))
    return written


def _description(result: Result, encoding: Encoding, is_flat: bool) -> dict[str, Any]:
    if encoding.format == "float" or (is_flat and encoding.is_json):
        return result.position
    return {**result.position, "shape": result.rows.shape[1:] if is_flat else result.rows.shape}


def _bytes_reply(
    reply: dict[str, Any], written: list[tuple[dict[str, Any], bytes]], encoding: Encoding
) -> Response:
    """Send the values one after another. The header `metadata` holds `reply`, with where each of them is."""
    start = 0
    for description, value in written:
        end = start + len(value)
        place = {"embed_dtype": encoding.dtype, "endianness": encoding.endianness, "start": start, "end": end}
        reply["data"].append(description | place)
        start = end
    headers = {"metadata": json.dumps(reply)} if encoding.format == "bytes" else None  # in ASCII
    body = b"".join(value for _, value in written)
    return Response(body, headers=headers, media_type="application/octet-stream")


async def embed(fields: Fields, calls: CallGroup, prefers_openai_tokens: bool) -> dict[str, Any] | Response:
    """Answer with a vector for each input, or for each page of a PDF, in their order."""
    pooling, inputs = await _take_request(fields, calls, task="embed")
    encoding = take_encoding(fields)
    fields.refuse_the_rest()
    are_ids_own = pooling.options["add_special_tokens"] is False  # true is the default, and says nothing
    if not are_ids_own and may_be_openais(inputs, encoding.format, calls.exchange.user_agent):
        probe = TokenProbe(fields.model, calls.aside())
        inputs = await read_openai_tokens(inputs, fields.model_name, probe, prefers_openai_tokens)
    written = await _written_results(pooling, inputs, encoding)
    if not encoding.is_json:
        return _bytes_reply(list_reply("embd", fields, calls, []), written, encoding)
    data = [{"object": "embedding", **about, "embedding": msgspec.Raw(value)} for about, value in written]
    return list_reply("embd", fields, calls, data)


async def pool(fields: Fields, calls: CallGroup) -> dict[str, Any] | Response:
    """Answer with the result of any `task` for each input. It has a row for each token, or is one row."""
    task = fields.take("task", _Task, None)
    pooling, inputs = await _take_request(fields, calls, task)
    encoding = take_encoding(fields)
    fields.refuse_the_rest()
    written = await _written_results(pooling, inputs, encoding)
    if not encoding.is_json:
        return _bytes_reply(list_reply("pool", fields, calls, []), written, encoding)
    data = [{"object": "pooling", **about, "data": msgspec.Raw(value)} for about, value in written]
    return list_reply("pool", fields, calls, data)


async def classify(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Answer with each input's score for each label, and the label that has the highest."""
    pooling, inputs = await _take_request(fields, calls, task="classify")
    fields.refuse_the_rest()
    results = await pooling.all_results(inputs)
    written = await VectorWriter().write([result.rows for result in results], Encoding(), is_flat=True)
    data = []
    for result, scores in zip(results, written, strict=True):
        label = pooling.labels[result.rows.argmax()] if pooling.labels else None
        entry = {"label": label, "probs": msgspec.Raw(scores), "num_classes": result.rows.size}
        data.append(result.position | entry)
    return list_reply("classify", fields, calls, data)
