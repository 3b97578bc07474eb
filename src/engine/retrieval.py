"""The library's calls for vectors and scores, which `Engine` inherits."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import msgspec
import numpy as np

from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.engine.outputs.output import Output, Pooled
from despina.engine.pooling.inputs import POOLING_PARAMS, PoolingCall
from despina.engine.pooling.plan import Plan
from despina.engine.pooling.wire import EmbeddingRequest, Input, Item, PoolingParams
from despina.errors import DespinaError, InvalidRequest

# A text, a file's bytes, token ids, or a mapping with `text`, `images` or `messages`.
GivenInput = str | bytes | Sequence[int] | Mapping[str, Any]
_FILE_TYPES = (bytes, bytearray, memoryview)


class Ranked(NamedTuple):
    """A document's place in the list that was given, and its score. A PDF has the score of its best page."""

    index: int  # type: ignore[assignment]  # it hides the tuple's method
    score: float
    page: int  # of a PDF, from 1. Any other document has only one


def _as_input(given: GivenInput, name: str) -> Input:
    if isinstance(given, str):
        return given
    if isinstance(given, _FILE_TYPES):
        return Item(images=[bytes(given)])
    try:
        if not isinstance(given, Mapping):
            return [operator.index(token_id) for token_id in given]
        fields = dict(given)
        messages = fields.pop("messages", None)
        item = msgspec.convert(fields, Item)
        if messages is not None:
            item.messages = msgspec.Raw(msgspec.json.encode(messages))
        return item
    except (msgspec.MsgspecError, TypeError, UnicodeError) as error:
        raise InvalidRequest(
            f"`{name}` must be a text, a file's bytes, token ids, or a dict with `text`, `images` or "
            f"`messages`: {error}"
        ) from error


def _as_inputs(inputs: Iterable[GivenInput], name: str) -> list[Any]:
    if isinstance(inputs, (str, Mapping, *_FILE_TYPES)) or not np.iterable(inputs):
        raise InvalidRequest(f"`{name}` must be a list; put a single input into one")
    if hasattr(inputs, "columns"):  # a DataFrame would give the names of those
        raise InvalidRequest(f"`{name}` is a table; pass one of its columns")
    return [_as_input(given, f"{name}[{index}]") for index, given in enumerate(inputs)]


def _take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _read_options(task: str, given: dict[str, Any]) -> tuple[EmbeddingRequest, SamplingParams]:
    """Return the request without its inputs, and its sampling parameters."""
    for name in ("input", "task"):
        if name in given:
            raise InvalidRequest(f"`{name}` is no option: the call and its arguments say that")
    options = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()
    }
    params = parse_sampling_params(_take(options, POOLING_PARAMS))
    changes = _take(options, PoolingParams.__struct_fields__)
    try:
        nested = msgspec.convert(options.get("pooling_params") or {}, dict)
        fields = {"task": task, "pooling_params": nested | changes}
        return msgspec.convert(options | fields, EmbeddingRequest), params
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the options are not valid: {error}") from error


def _no_results(plan: Plan) -> Pooled:
    rows = np.empty((0, plan.result_size), np.float32)
    counts = np.empty(0, np.uint32)
    return Pooled(plan.task, rows, counts, counts, counts, plan.labels, has_vllm_form=False)


def _by_result(pooled: Pooled) -> list[np.ndarray]:
    return np.split(pooled.rows, pooled.row_counts.cumsum(dtype=np.int64))[:-1]


class Retrieval:
    """Each call takes a list of inputs, and gives a result for each: for a PDF, one for each page.

    The `options` are the fields of `embedding_request` and of its `pooling_params`, and the sampling
    parameters for LoRA and for sharing the engine.
    """

    _frontend: Frontend

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a classifier's columns."""
        return self._frontend.pooling.recipe.labels

    def embed(self, inputs: Iterable[GivenInput], **options: Any) -> np.ndarray:
        """Return the vectors, as float32 [results, size]."""
        return self._pool("embed", inputs, options).rows

    def embed_tokens(self, inputs: Iterable[GivenInput], **options: Any) -> list[np.ndarray]:
        """Return a vector for each token: an array [tokens, size] for each result."""
        return _by_result(self._pool("token_embed", inputs, options))

    def classify(
        self, inputs: Iterable[GivenInput], query: GivenInput | None = None, **options: Any
    ) -> np.ndarray:
        """Return [results, labels]. With a `query`, that is the first text of a pair with each input."""
        return self._pool("classify", inputs, options, query).rows

    def classify_tokens(self, inputs: Iterable[GivenInput], **options: Any) -> list[np.ndarray]:
        """Return an array [tokens, labels] for each result."""
        return _by_result(self._pool("token_classify", inputs, options))

    def score(self, query: GivenInput, documents: Iterable[GivenInput], **options: Any) -> np.ndarray:
        """Return how well each document, or each page, matches `query`. Higher is better."""
        return self._pool("score", documents, options, query).rows[:, 0]

    def rerank(
        self, query: GivenInput, documents: Iterable[GivenInput], top_n: int | None = None, **options: Any
    ) -> list[Ranked]:
        """Return the `top_n` documents, or all, with the best match for `query` first."""
        if top_n is not None and top_n < 1:
            raise InvalidRequest(f"`top_n` is {top_n}, but must be at least 1")
        pooled = self._pool("score", documents, options, query)
        best: dict[int, Ranked] = {}
        page = 0
        for index, score in zip(pooled.input_indices.tolist(), pooled.rows[:, 0].tolist(), strict=True):
            page = page + 1 if index in best else 1
            if page == 1 or score > best[index].score:
                best[index] = Ranked(index, score, page)
        return sorted(best.values(), key=lambda ranked: -ranked.score)[:top_n]

    def _pool(
        self,
        task: str,
        inputs: Iterable[GivenInput],
        options: dict[str, Any],
        query: GivenInput | None = None,
    ) -> Pooled:
        request, params = _read_options(task, options)
        request.input = _as_inputs(inputs, "inputs" if query is None else "documents")
        if query is not None:
            request.query = [_as_input(query, "query")]
        if not request.input:
            return _no_results(self._frontend.pooling.plan(request, self._frontend.core))

        events: SimpleQueue[Output | DespinaError] = SimpleQueue()
        cancel = self._frontend.pool(PoolingCall(request, RawInput(""), params), events.put)
        try:
            event = events.get()
        finally:
            cancel()  # after Ctrl-C
        if isinstance(event, DespinaError):
            raise event
        assert event.pooled
        return event.pooled
