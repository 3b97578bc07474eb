"""Sends a request's inputs to a model for vectors or scores, and reads the results."""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.deltas import Delta
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.lacking import Lacking
from despina.gateway.pooling_inputs import Entries

# What these routes take of the fields that the others refuse.
TRUNCATION_OPTIONS = ("truncate_prompt_tokens", "truncation_side")

_CALL_BYTES = 8 << 20  # of inputs. It is half the default of a model's `max_text_bytes`
# A row for each token is thousands of times as large as its text, so a reply's limit must be checked sooner.
_TOKEN_TASK_CALL_BYTES = 32 << 10
_OVER_MODELS_BYTES = re.compile(r"`embedding_request` has .* over `max_text_bytes`")
_PLACE = re.compile(r"`(input|query)\[(\d{1,9})\]`")
_LACKING = {
    "mm_processor_kwargs": Lacking([{}], "set it in the model's settings"),
    "padding": Lacking(["do_not_pad"], "leave it out, since a model that needs padding gets it"),
}


class Result(NamedTuple):
    """What the model has made of one input, or of one page of it."""

    index: int  # type: ignore[assignment]  # of the input. It hides the tuple's method
    page: int | None  # of a PDF, from 1
    rows: np.ndarray  # float32 [rows, size]
    num_tokens: int

    @property
    def position(self) -> dict[str, int]:
        """The fields that say in a reply what the result is of."""
        if self.page is None:
            return {"index": self.index}
        return {"index": self.index, "page": self.page}


class _Answer(msgspec.Struct):
    """The backend's `text_output`. It holds those arrays for which the model's config has no output."""

    task: str
    labels: list[str]
    token_counts: list[int]
    vectors: list[msgspec.Raw] = []
    scores: list[msgspec.Raw] = []
    row_counts: list[int] = []
    input_indices: list[int] = []


def _counts(tensor: bytes | None, listed: list[int]) -> list[int]:
    return listed if tensor is None else memoryview(tensor).cast("I").tolist()


async def _rows(delta: Delta, answer: _Answer, num_rows: int) -> np.ndarray:
    tensor = delta.vectors or delta.scores
    if tensor:
        return np.frombuffer(tensor, np.float32).reshape(num_rows, -1)
    rows = []
    pacer = limits.Pacer()
    for row in answer.vectors or answer.scores:
        rows.append(np.array(msgspec.json.decode(row), np.float32))
        await pacer.after(1 + len(row) // 256)
    return np.stack(rows)


class PoolingCalls:
    """The calls to Triton for one request's inputs. That is one call, unless the list is very large.

    A route adds its own `options` and `pooling_params`, and then reads `results`.
    """

    def __init__(self, fields: Fields, calls: CallGroup, task: str | None) -> None:
        """Take the fields that all such routes have."""
        fields.refuse_each(_LACKING)
        self.options: dict[str, Any] = {
            "task": task,
            "truncate_prompt_tokens": fields.take(
                "truncate_prompt_tokens", Annotated[int, Meta(ge=-1)], None
            ),
            "truncation_side": fields.take("truncation_side", Literal["left", "right"], None),
        }
        self.pooling_params: dict[str, Any] = {"use_activation": _take_activation(fields)}
        self.wording: dict[str, str] = {}  # for errors: the client's words for some of the backend's
        self.task = task  # as the model has answered, like `labels`
        self.labels: list[str] = []
        self._model = fields.model
        self._calls = calls
        lora_name = fields.take("lora_name", str, None)
        self._parameters = msgspec.json.encode({"lora_name": lora_name, **fields.take_sharing()})
        limits.SHARED_PARAMETER_BYTES.check(len(self._parameters))

    async def all_results(self, inputs: Entries, queries: Entries | None = None) -> list[Result]:
        return [result async for results in self.results(inputs, queries) for result in results]

    async def results(
        self, inputs: Entries, queries: Entries | None = None
    ) -> AsyncGenerator[list[Result], None]:
        """Yield each call's results, in the order of `inputs`. There is one query, or one for each input."""
        sizes = [len(entry.json) for entry in inputs.items]
        if queries and len(queries.items) > 1:
            sizes = [size + len(query.json) for size, query in zip(sizes, queries.items, strict=True)]
        may_be_per_token = self.task is None or self.task.startswith("token_")
        most_bytes = _TOKEN_TASK_CALL_BYTES if may_be_per_token else _CALL_BYTES
        turn = self._calls.list_turn if len(sizes) > 1 else contextlib.nullcontext
        start = 0
        async with turn():
            while start < len(sizes):
                part = _next_part(sizes, start, most_bytes)
                try:
                    delta = await self._call(inputs, queries, part)
                except ApiError as error:
                    if part.stop == start + 1 or not _OVER_MODELS_BYTES.match(str(error)):
                        raise self._reworded(error, inputs, queries, start) from error
                    self._calls.exchange.error_status = None
                    most_bytes = sum(sizes[part]) // 2  # the model's limit is lower than the default
                    continue
                yield await self._read(delta, inputs, start)
                start = part.stop

    async def _call(self, inputs: Entries, queries: Entries | None, part: slice) -> Delta:
        request = {name: value for name, value in self.options.items() if value is not None}
        request["pooling_params"] = self.pooling_params
        request["input"] = [msgspec.Raw(entry.json) for entry in inputs.items[part]]
        if queries:
            own_queries = queries.items[part] if len(queries.items) > 1 else queries.items
            request["query"] = [msgspec.Raw(entry.json) for entry in own_queries]
        tensors = {"embedding_request": msgspec.json.encode(request), "sampling_parameters": self._parameters}
        deltas = self._calls.infer(self._model, [tensors], first_index=part.start)
        (delta,) = [delta async for delta in deltas]
        return delta

    async def _read(self, delta: Delta, inputs: Entries, start: int) -> list[Result]:
        answer = msgspec.json.decode(delta.text, type=_Answer)
        self.task = answer.task
        self.labels = answer.labels
        row_counts = _counts(delta.row_counts, answer.row_counts)
        indices = [start + index for index in _counts(delta.input_indices, answer.input_indices)]
        rows = await _rows(delta, answer, sum(row_counts))
        results = []
        first_row = 0
        for index, page, num_rows, num_tokens in zip(
            indices, _pages(indices, inputs), row_counts, answer.token_counts, strict=True
        ):
            results.append(Result(index, page, rows[first_row : first_row + num_rows], num_tokens))
            first_row += num_rows
        return results

    def _reworded(self, error: ApiError, inputs: Entries, queries: Entries | None, start: int) -> ApiError:
        """Make `error` name the client's fields. The call's first input is the client's at `start`."""
        message = str(error)
        if _OVER_MODELS_BYTES.match(message):  # the call had only that input
            subject = "with its query, it" if queries else "it"
            message = message.replace("`embedding_request`", f"`input[0]`: {subject}", 1)
        found = _PLACE.match(message)
        rest = message[found.end() :] if found else message
        for ours, theirs in self.wording.items():
            rest = rest.replace(ours, theirs)
        if not found:
            return ApiError(error.status, rest, error.param, error.code)
        entries = queries if queries and found[1] == "query" else inputs
        index = start + int(found[2]) if len(entries.items) > 1 else 0
        return ApiError(error.status, f"`{entries.place_of(index)}`{rest}", entries.field, error.code)


def _take_activation(fields: Fields) -> bool | None:
    """Take `use_activation`, which older clients of vLLM call `normalize`."""
    use_activation = fields.take("use_activation", bool, None)
    normalize = fields.take("normalize", bool, use_activation)
    if use_activation not in (None, normalize):
        raise ApiError(400, "`normalize` and `use_activation` mean the same, and they differ", "normalize")
    return normalize


def _next_part(sizes: list[int], start: int, most_bytes: int) -> slice:
    """Return the inputs from `start` that fit `most_bytes`, and at least one."""
    end = start + 1
    num_bytes = sizes[start]
    while end < len(sizes) and num_bytes + sizes[end] <= most_bytes:
        num_bytes += sizes[end]
        end += 1
    return slice(start, end)


def _pages(indices: list[int], inputs: Entries) -> Iterator[int | None]:
    """Yield each result's page. A file at a URL is known to be a PDF only by having several."""
    page = 0
    for position, index in enumerate(indices):
        follows = position > 0 and indices[position - 1] == index
        page = page + 1 if follows else 1
        has_more = indices[position + 1 : position + 2] == [index]
        yield page if follows or has_more or inputs.items[index].is_pdf else None
