"""Cohere's /v1/embed and /v2/embed."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.embeddings import PROMPT_OF_INPUT_TYPE, Dimensions
from despina.gateway.errors import OVERFLOW, ApiError
from despina.gateway.fields import Fields
from despina.gateway.models import query_one
from despina.gateway.pooling_calls import TRUNCATION_OPTIONS, PoolingCalls, Result
from despina.gateway.pooling_inputs import Entries, media_entry, take_contents, text_entry
from despina.gateway.vectors import Encoding, VectorWriter

_Types = Annotated[list[str], Meta(max_length=16)]
_TYPES = ("float", "base64", "binary", "ubinary")
_SIDE_OF_TRUNCATE = {"START": "left", "END": "right"}
_PROMPT_OF_INPUT_TYPE = PROMPT_OF_INPUT_TYPE | {"image": "document"}
_OPTIONAL_PROMPTS = ("classification", "clustering")  # few checkpoints have these, and the others need none
_SIGNED_OFFSET = 128  # `binary` is `ubinary` less this


def _take_inputs(fields: Fields) -> Entries:
    names = [name for name in ("texts", "images", "inputs") if fields.peek(name) is not None]
    names = [name for name in names if not fields.is_empty_list(name)]
    if len(names) != 1:
        raise ApiError(400, "give exactly one of `texts`, `images` and `inputs`, and not empty", "texts")
    (name,) = names
    fields.drop(*{"texts", "images", "inputs"} - {name})
    if name == "inputs":
        return take_contents(fields, name)
    given = fields.take_each(name, str, limits.PROMPTS)
    if name == "texts":
        return Entries(name, [text_entry(text) for text in given], is_list=True)
    return Entries(name, [media_entry("", [image]) for image in given], is_list=True)


def _take_types(fields: Fields) -> list[str]:
    types = fields.take("embedding_types", _Types, [])
    for name in types:
        if name not in _TYPES:
            message = f"`embedding_types` has `{name:.50}`, but only {', '.join(_TYPES)} are supported"
            raise ApiError(400, message, "embedding_types", "unsupported_parameter")
    return list(dict.fromkeys(types))


def _take_truncation(fields: Fields, pooling: PoolingCalls) -> int | None:
    """Set how `pooling` truncates. Return the most tokens of an input, if a longer one is to be refused."""
    truncate = fields.take("truncate", Literal["NONE", "START", "END"], "END")
    max_tokens = fields.take("max_tokens", Dimensions, None)
    if truncate == "NONE":
        pooling.wording["`truncate_prompt_tokens` to -1"] = "`truncate` to END"
        return max_tokens
    pooling.options["truncate_prompt_tokens"] = max_tokens or -1
    pooling.options["truncation_side"] = _SIDE_OF_TRUNCATE[truncate]
    pooling.wording["`truncate_prompt_tokens`"] = "`max_tokens`"
    pooling.wording["-1 stands for the most"] = "leave it out for the most"
    return None


async def _prompt_name(input_type: str | None, model: str, calls: CallGroup) -> str | None:
    if input_type not in _OPTIONAL_PROMPTS:
        return _PROMPT_OF_INPUT_TYPE.get(input_type or "", input_type)
    facts = await query_one(calls, model, question={})
    return next((name for name in facts.get("prompt_names", ()) if name.lower() == input_type), None)


def _check_results(results: list[Result], inputs: Entries, max_tokens: int | None) -> None:
    for result in results:
        place = inputs.place_of(result.index)
        if result.page and result.page > 1:
            message = f"`{place}` has several pages, and this reply has one vector for it; use /v1/embeddings"
            raise ApiError(400, message, inputs.field)
        if max_tokens and result.num_tokens > max_tokens:
            message = (
                f"`{place}`: the prompt is too long: it has {result.num_tokens} tokens, over `max_tokens`; "
                "shorten it, or set `truncate` to END to cut it"
            )
            raise ApiError(400, message, inputs.field, OVERFLOW)


async def _written(results: list[Result], kind: str, writer: VectorWriter) -> list[Any]:
    rows = [result.rows for result in results]
    if kind in ("float", "base64"):
        return [msgspec.Raw(vector) for vector in await writer.write(rows, Encoding(kind), is_flat=True)]
    bits = np.packbits(np.concatenate(rows) > 0, axis=1)
    if kind == "binary":
        return (bits.astype(np.int16) - _SIGNED_OFFSET).tolist()
    return bits.tolist()


async def _embed(fields: Fields, calls: CallGroup, types: list[str]) -> dict[str, Any]:
    inputs = _take_inputs(fields)
    for name in TRUNCATION_OPTIONS:
        fields.refuse(name, [], "set `truncate` and `max_tokens`")
    pooling = PoolingCalls(fields, calls, task="embed")
    max_tokens = _take_truncation(fields, pooling)
    pooling.pooling_params["dimensions"] = fields.take("output_dimension", Dimensions, None)
    pooling.wording |= {"`dimensions`": "`output_dimension`", "`prompt_name`": "`input_type`"}
    input_type = fields.take("input_type", str, None)
    fields.refuse_the_rest()
    pooling.options["prompt_name"] = await _prompt_name(input_type, fields.model, calls)

    results = await pooling.all_results(inputs)
    _check_results(results, inputs, max_tokens)
    writer = VectorWriter()
    texts = [msgspec.Raw(entry.json) for entry in inputs.items] if inputs.field == "texts" else []
    return {
        "id": f"embd-{calls.exchange.request_id}",
        "response_type": "embeddings_by_type",
        "embeddings": {kind: await _written(results, kind, writer) for kind in types},
        "texts": texts,
        "meta": {"billed_units": {"input_tokens": calls.exchange.usage.num_input_tokens}},
    }


async def embed_v2(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Answer with a vector for each input, in each of the `embedding_types`."""
    return await _embed(fields, calls, _take_types(fields) or ["float"])


async def embed_v1(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Answer as `embed_v2` does. Without `embedding_types`, the vectors are a bare list."""
    types = _take_types(fields)
    reply = await _embed(fields, calls, types or ["float"])
    if not types:
        reply["response_type"] = "embeddings_floats"
        reply["embeddings"] = reply["embeddings"]["float"]
    return reply
