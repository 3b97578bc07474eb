"""The state of a request for vectors or scores, which has a child for each input or page."""

from array import array
from typing import NamedTuple

import numpy as np

from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.outputs.output import Output, OutputCallback, Pooled, Start
from despina.engine.outputs.parent_request import MAX_OPEN_INPUTS, ParentRequest
from despina.engine.pooling.inputs import Origin
from despina.engine.pooling.plan import Plan
from despina.engine.pooling.scores import compare
from despina.engine.request import Abort, NewToken, PromptResult, Request, RequestBatch
from despina.errors import EngineError


class _Child(NamedTuple):
    batch: set[int]  # the ids of the unfinished children that came with it
    is_query: bool
    input_index: int
    first_row: int  # of its result


class PoolingRequest(ParentRequest):
    """Writes each child's result straight into the one array that the client gets.

    Only a few batches of children are open at a time, so a long list takes little more than its results.
    """

    def __init__(self, job: InputJob, callback: OutputCallback) -> None:
        super().__init__(job, callback)
        self._plan: Plan | None = None
        self._children: dict[int, _Child] = {}  # the unfinished ones, by request id
        self._num_open_batches = 0
        self._num_reserved = MAX_OPEN_INPUTS  # inputs that a worker is still to post
        self._has_all_inputs = False
        self._is_finished = False
        self._arrived: list[tuple[int, np.ndarray]] = []  # results that are not yet placed

        self._rows = np.empty((0, 0), np.float32)
        self._num_rows = 0  # that have been given to a child
        self._row_counts = array("I")
        self._input_indices = array("I")
        self._token_counts = array("I")
        self._queries: list[np.ndarray | None] = []
        self._num_missing_queries = 0
        self._num_tokens = 0
        self._num_cached_tokens = 0
        self._start: Start | None = None

    @property
    def is_finished(self) -> bool:
        return self._is_finished

    def add_input(self, child_input: ChildInput | None) -> None:
        if child_input is None:
            self._has_all_inputs = True
            return
        self._num_reserved -= 1
        self._num_open_batches += 1
        origin: Origin = child_input.origin
        plan = origin.plan
        if self._plan is None:
            self._plan = plan
            self._rows = np.empty((origin.min_rows, plan.result_size), np.float32)
        requests = child_input.requests
        batch = {request.id for request in requests}
        for request, input_index in zip(requests, origin.input_indices, strict=True):
            self._children[request.id] = _Child(batch, origin.is_query, input_index, self._num_rows)
            self._num_tokens += len(request.prompt.token_ids)
            if origin.is_query:
                self._queries.append(None)
                self._num_missing_queries += 1
            else:
                self._num_rows += self._add_result(request, input_index, plan)
        if self._num_rows > len(self._rows):  # in place, where a copy would double the peak
            self._rows.resize((self._num_rows, plan.result_size), refcheck=False)
        self.to_core.append(requests[0] if len(requests) == 1 else RequestBatch(requests))

    def _add_result(self, request: Request, input_index: int, plan: Plan) -> int:
        """Note the result that `request` will give, and return its number of rows."""
        num_tokens = len(request.prompt.token_ids)
        num_rows = num_tokens if plan.keeps_row_per_token else 1
        self._row_counts.append(num_rows)
        self._input_indices.append(input_index)
        self._token_counts.append(num_tokens)
        return num_rows

    def add_prompt(self, result: PromptResult) -> None:
        self._num_cached_tokens += result.num_cached_tokens
        if self._start is None:
            self._start = Start(result.queued_time, result.scheduled_time, 0, result.max_tokens)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        rows = tokens[0].pooled
        if request_id in self._children and rows is not None:
            self.has_started = True
            self._arrived.append((request_id, rows))

    def waits_for(self, request_id: int) -> bool:
        return request_id in self._children

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        arrived = self._arrived
        self._arrived = []
        for request_id, rows in arrived:
            if self._children[request_id].is_query:
                self._queries[self._finish(request_id).input_index] = rows
                self._num_missing_queries -= 1
        for request_id, rows in arrived:
            if request_id not in self._children:
                continue
            if self._num_missing_queries:
                self._arrived.append((request_id, rows))
            else:
                self._place(self._finish(request_id), rows)
        if self._children or not self._has_all_inputs or self._is_finished:
            return []
        self._is_finished = True
        return [self._output()]

    def _finish(self, request_id: int) -> _Child:
        child = self._children.pop(request_id)
        child.batch.remove(request_id)
        if not child.batch:
            self._num_open_batches -= 1
        return child

    def _place(self, child: _Child, rows: np.ndarray) -> None:
        assert self._plan
        comparison = self._plan.comparison
        if comparison:
            query = self._queries[child.input_index if len(self._queries) > 1 else 0]
            assert query is not None
            self._rows[child.first_row] = compare(comparison, query, rows)
        else:
            self._rows[child.first_row : child.first_row + len(rows)] = rows

    def _output(self) -> Output:
        plan = self._plan
        assert plan and self._start
        if not (np.isfinite(self._rows.min()) and np.isfinite(self._rows.max())):
            raise EngineError("the model's result is not a number; if its `dtype` is float16, try bfloat16")
        pooled = Pooled(
            task=plan.task,
            rows=self._rows,
            row_counts=np.asarray(self._row_counts),
            input_indices=np.asarray(self._input_indices),
            token_counts=np.asarray(self._token_counts),
            labels=plan.labels,
            has_vllm_form=plan.has_vllm_form,
        )
        return Output(
            text="",
            token_ids=[],
            finish_reason="stop",
            num_input_tokens=self._num_tokens,
            num_cached_tokens=self._num_cached_tokens,
            pooled=pooled,
            start=self._start._replace(num_cached_tokens=self._num_cached_tokens),
        )

    def reserve_inputs(self) -> int:
        if self._has_all_inputs or self._num_reserved:
            return 0
        self._num_reserved = MAX_OPEN_INPUTS - self._num_open_batches
        return self._num_reserved

    def abort(self) -> None:
        self.to_core += [Abort(request_id) for request_id in self._children]
        self._children = {}
        self._arrived = []
