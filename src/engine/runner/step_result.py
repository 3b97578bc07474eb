"""A step's results on their way from the device to the host."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from despina.engine.request import RankedToken
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.runner.sampling.sampler import ranked_tokens
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import ModelRunnerOutput
from despina.errors import DespinaError


class StepResult:
    """Starts the downloads of a step that has been queued. Until `collect`, its tokens are placeholders."""

    def __init__(
        self,
        table: RequestTable,
        transfer: Transfer,
        samples: Samples,
        ranking: list[Tensor],
        vectors: Tensor | None,
        prompt_scores: Mapping[int, Callable[[], list[list[RankedToken]]]],
        unsampled: list[int],
        failures: dict[int, DespinaError],
    ) -> None:
        """`ranking` is the sampler's, and `vectors` has a row for each request that wants an embedding."""
        self._table = table
        self._samples = samples
        self._prompt_scores = prompt_scores
        self._unsampled = unsampled
        self._failures = failures
        # By the time of `collect`, other requests may have these request indices.
        self._num_logprobs = table.sampling["num_logprobs"][samples.req_indices]
        self._embedding_sizes = table.embedding_sizes[samples.requests]
        self._positions = table.append_placeholders(samples.requests)
        table.unsettled = set(samples.proposals)
        tensors = {"token_ids": samples.token_ids}
        if vectors is not None:
            tensors["vectors"] = vectors
        if samples.proposals:
            tensors["num_accepted"] = samples.outcome(transfer.upload).num_accepted
        self._names = list(tensors)
        self._wait = transfer.download([*tensors.values(), *ranking])

    def collect(self) -> ModelRunnerOutput:
        """Wait for the step, put its tokens in the request table, and return its results."""
        downloaded = self._wait()
        arrays = dict(zip(self._names, downloaded, strict=False))
        ranked = self._ranked_by_row(downloaded[len(self._names) :])
        token_ids = arrays["token_ids"]
        requests = self._samples.requests
        first_ids = token_ids[: len(requests)]
        self._table.fill_placeholders(requests, self._positions, first_ids)

        result = ModelRunnerOutput(failures=self._failures)
        result.prompt_logprobs = {req_index: read() for req_index, read in self._prompt_scores.items()}
        result.token_ids = dict(zip(requests.tolist(), first_ids.tolist(), strict=True))
        for req_index in self._unsampled:
            del result.token_ids[req_index]
        result.logprobs = {
            int(requests[row]): tokens for row, tokens in ranked.items() if row < len(requests)
        }
        if "vectors" in arrays:
            for row, vector in zip(np.flatnonzero(self._embedding_sizes), arrays["vectors"], strict=True):
                result.embeddings[int(requests[row])] = vector[: self._embedding_sizes[row]]
        for req_index in self._samples.proposals:
            rows = self._samples.rows[req_index, 1 : 1 + arrays["num_accepted"][req_index]].tolist()
            result.further[req_index] = [(int(token_ids[row]), ranked.get(row)) for row in rows]
            self._table.settle(req_index, token_ids[rows].tolist())
        return result

    def _ranked_by_row(self, ranking: list[np.ndarray]) -> dict[int, list[RankedToken]]:
        if not ranking:
            return {}
        rows = np.flatnonzero(self._num_logprobs >= 0)
        return dict(zip(rows.tolist(), ranked_tokens(self._num_logprobs[rows], *ranking), strict=True))
