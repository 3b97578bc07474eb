"""vLLM's /score, and /rerank for its clients, Jina's and Cohere's."""

from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.embeddings import list_reply
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields, decode
from despina.gateway.lacking import Lacking
from despina.gateway.pooling_calls import PoolingCalls
from despina.gateway.pooling_inputs import (
    CONTENT_KEYS,
    Entries,
    Entry,
    content_entry,
    take_contents,
    take_listed,
    text_entry,
)
from despina.gateway.vectors import with_few_digits

_Count = Annotated[int, Meta(ge=0)]  # 0 sets no limit
# The names that /score takes for its queries and its documents.
_SIDES = [("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")]
_COHERES_LACKING = {
    "max_chunks_per_doc": Lacking([], "split long documents yourself, or set `truncate_prompt_tokens`"),
    "relevant_spans": Lacking([]),
}


class _TemplateOptions(msgspec.Struct, forbid_unknown_fields=True):
    instruction: str | None = None


class _Score(NamedTuple):
    """A document's score. For a PDF, it is that of the best page."""

    position: dict[str, int]
    value: float


def _take_scoring(fields: Fields, calls: CallGroup) -> PoolingCalls:
    pooling = PoolingCalls(fields, calls, task="score")
    for name in ("max_tokens_per_query", "max_tokens_per_doc"):
        pooling.options[name] = fields.take(name, _Count, 0) or None
    pooling.options["prompt_name"] = fields.take("prompt_name", str, None)

    template_options = fields.take("chat_template_kwargs", _TemplateOptions, _TemplateOptions())
    instruction = fields.take("instruction", str, None)
    if template_options.instruction is not None:  # which wins in vLLM too
        instruction = template_options.instruction
    if instruction is None:
        pooling.options["prompt"] = fields.take("prompt", str, None)
    else:
        fields.refuse("prompt", [], "it means the same as `instruction`, so give only one")
        pooling.options["prompt"] = instruction
        pooling.wording["`prompt`"] = "`instruction`"
    return pooling


async def _scores(pooling: PoolingCalls, queries: Entries, documents: Entries) -> list[_Score]:
    """Return a score for each of `documents`, in their order."""
    results = await pooling.all_results(documents, queries)
    values = with_few_digits(np.concatenate([result.rows[0] for result in results])).tolist()
    best: dict[int, _Score] = {}
    for result, value in zip(results, values, strict=True):
        if result.index not in best or value > best[result.index].value:
            best[result.index] = _Score(result.position, value)
    return list(best.values())


def _names_of_sides(fields: Fields) -> tuple[str, str]:
    for names in _SIDES:
        if all(fields.peek(name) is not None for name in names):
            return names
    choices = ", or ".join(f"`{first}` and `{second}`" for first, second in _SIDES)
    raise ApiError(400, f"the request needs {choices}", "queries")


async def score(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Answer with a score for each document, against the one query or against its own."""
    query_name, document_name = _names_of_sides(fields)
    queries = take_contents(fields, query_name)
    documents = take_contents(fields, document_name)
    if len(queries.items) not in (1, len(documents.items)):
        message = (
            f"`{query_name}` has {len(queries.items)} inputs; send one, or one for each of the "
            f"{len(documents.items)} in `{document_name}`"
        )
        raise ApiError(400, message, query_name)
    pooling = _take_scoring(fields, calls)
    fields.refuse_the_rest()
    scores = await _scores(pooling, queries, documents)
    data = [{**position, "object": "score", "score": value} for position, value in scores]
    return list_reply("score", fields, calls, data)


def _is_object(data: msgspec.Raw) -> bool:
    return memoryview(data)[:1] == b"{"


def _document_entry(data: msgspec.Raw, rank_fields: list[str], place: str) -> Entry:
    """Read a document. As with Cohere, an object may have further keys, which `rank_fields` can name."""
    if not _is_object(data):
        return content_entry(data, "documents", place)
    values = decode(data, dict[str, msgspec.Raw], "documents", place)
    if not rank_fields:
        content = {key: values[key] for key in CONTENT_KEYS if key in values}
        return content_entry(msgspec.Raw(msgspec.json.encode(content)), "documents", place)
    keys = [key for key in rank_fields if key in values]
    if not keys:
        raise ApiError(400, f"`{place}` has none of the keys in `rank_fields`", "documents")
    texts = [decode(values[key], str, "documents", f"{place}.{key:.100}") for key in keys]
    return text_entry("\n".join(texts))


def _shown_document(data: msgspec.Raw) -> Any:
    """Return a document for the reply. vLLM calls its parts `multi_modal` there."""
    if not _is_object(data):
        return {"text": data}
    values = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    if "content" in values and memoryview(values["content"])[:1] == b"[":
        values["multi_modal"] = values.pop("content")
    return values


def _take_documents(fields: Fields) -> tuple[Entries, list[msgspec.Raw]]:
    """Return the documents for the model, and as they were sent."""
    rank_fields = list(dict.fromkeys(fields.take_each("rank_fields", str, limits.FIELDS)))
    sent, is_list = take_listed(fields, "documents")
    documents = Entries("documents", [], is_list)
    for index, data in enumerate(sent):
        documents.items.append(_document_entry(data, rank_fields, documents.place_of(index)))
    return documents, sent


async def rerank(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Answer with the `top_n` documents that match `query` best, the best first."""
    fields.refuse_each(_COHERES_LACKING)
    query = content_entry(fields.take("query", msgspec.Raw), "query", "query")
    documents, sent = _take_documents(fields)
    top_n = fields.take("top_n", _Count, 0) or None
    returns_documents = fields.take("return_documents", bool, default=True)
    pooling = _take_scoring(fields, calls)
    fields.refuse_the_rest()

    scores = await _scores(pooling, Entries("query", [query], is_list=False), documents)
    scores.sort(key=lambda found: found.value, reverse=True)
    results = []
    for position, value in scores[:top_n]:
        result: dict[str, Any] = {**position, "relevance_score": value}
        if returns_documents:
            result["document"] = _shown_document(sent[position["index"]])
        results.append(result)
    usage = calls.exchange.usage
    return {
        "id": f"rerank-{calls.exchange.request_id}",
        "model": fields.model_name,
        "results": results,
        "usage": usage.as_json("prompt_tokens"),
        "meta": {"tokens": {"input_tokens": usage.num_input_tokens}},  # where Cohere's client looks
    }


async def rerank_v2(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Rerank as the second version of Cohere's API does, whose clients count on long documents being cut."""
    fields.set_default("truncate_prompt_tokens", -1)
    return await rerank(fields, calls)
