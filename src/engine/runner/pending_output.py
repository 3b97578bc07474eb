"""A step's results on their way from the device to the host."""

from collections.abc import Callable, Mapping

import numpy as np

from despina.engine.request import RankedToken
from despina.engine.runner.pooling import PooledBatch
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.runner.sampling.logprobs import ranked_tokens
from despina.engine.runner.sampling.prompt_logprobs import Scores
from despina.engine.runner.sampling.sampler import SamplerOutput
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import ModelRunnerOutput
from despina.errors import DespinaError


class PendingOutput:
    """Downloads the results of a step that has been queued.

    Until `collect` is called, the step's tokens are placeholders in the request table.
    """

    def __init__(
        self,
        table: RequestTable,
        transfer: Transfer,
        *,
        samples: Samples,
        sampler_output: SamplerOutput,
        pooled: list[PooledBatch],
        prompt_scores: Mapping[int, Callable[[], Scores]],
        failures: dict[int, DespinaError],
    ) -> None:
        """Start the downloads."""
        self._table = table
        self._samples = samples
        self._pooled = pooled
        self._prompt_scores = prompt_scores
        self._unsampled = sampler_output.unsampled
        self._failures = failures
        self._output: ModelRunnerOutput | None = None
        # This is read now. By the time of `collect`, other requests may have the request indices.
        self._num_logprobs = table.sampling["num_logprobs"][samples.req_indices]
        self._positions = table.append_placeholders(samples.requests)
        table.unsettled = set(samples.proposals)

        tensors = {"token_ids": samples.token_ids}
        for number, batch in enumerate(pooled):
            tensors[f"pooled {number}"] = batch.rows
        if samples.proposals:
            outcome = samples.outcome(transfer.upload)
            tensors["num_accepted"] = outcome.num_accepted
        self._names = list(tensors)
        self._wait = transfer.download([*tensors.values(), *sampler_output.ranking])

    def collect(self) -> ModelRunnerOutput:
        """Return the step's results. The first call waits for them, and puts the tokens in the table."""
        if self._output is None:
            self._output = self._read(self._wait())
        return self._output

    def _read(self, downloaded: list[np.ndarray]) -> ModelRunnerOutput:
        arrays = dict(zip(self._names, downloaded, strict=False))
        token_ids = arrays["token_ids"]
        # A request's first row has its first new token. The rows past its proposals come after all those.
        requests = self._samples.requests
        req_indices = requests.tolist()
        first_ids = token_ids[: len(requests)]
        self._table.fill_placeholders(requests, self._positions, first_ids)

        output = ModelRunnerOutput(failures=self._failures)
        for req_index, read_scores in self._prompt_scores.items():
            output.prompt_logprobs[req_index] = read_scores()
        output.token_ids = dict(zip(req_indices, first_ids.tolist(), strict=True))
        for req_index in self._unsampled:
            del output.token_ids[req_index]

        ranking = downloaded[len(self._names) :]
        logprobs = self._logprobs_by_row(ranking)
        for row, ranked in logprobs.items():
            if row < len(req_indices):
                output.logprobs[req_indices[row]] = ranked

        for number, batch in enumerate(self._pooled):
            output.pooled |= batch.by_request(arrays[f"pooled {number}"])

        for req_index in self._samples.proposals:
            num_accepted = arrays["num_accepted"][req_index]
            rows = self._samples.rows[req_index, 1 : 1 + num_accepted]
            further_ids = token_ids[rows].tolist()
            further_logprobs = map(logprobs.get, rows.tolist())
            output.further[req_index] = list(zip(further_ids, further_logprobs, strict=True))
            self._table.settle(req_index, further_ids)
        return output

    def _logprobs_by_row(self, ranking: list[np.ndarray]) -> dict[int, list[RankedToken]]:
        if not ranking:
            return {}
        rows = np.flatnonzero(self._num_logprobs >= 0)
        ranked = ranked_tokens(self._num_logprobs[rows], *ranking)
        return dict(zip(rows.tolist(), ranked, strict=True))
