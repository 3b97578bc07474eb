"""What proposals cost, learned from the steps that serve requests, so that a load has nothing to measure."""

import time
from collections.abc import Callable

from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.spec_decode.step_cost import StepCost

# The host's further work for a step with any proposals. It counts only beside a small model's steps.
_HOST_SECONDS = 0.0006
# Until steps have been timed, this share of a step of one row is taken to be the row's arithmetic.
_PRIOR_ARITHMETIC = 0.2
_TIMING_WEIGHT = 0.2  # of the latest step with further rows
# Each step without any moves the estimate back to the prior, so that one which is too high is tested again.
_PRIOR_WEIGHT = 0.002


def _prior_row_share(num_requests: int) -> float:
    step_cost = 1 + _PRIOR_ARITHMETIC * (num_requests - 1)
    return _PRIOR_ARITHMETIC / step_cost


class LearnedCost(StepCost):
    """Costs in units of the latest step of plain decodes. It is for steps that do not overlap.

    It compares each step that has further rows with the last one of the same batch that had none. So it
    follows the length of the context, the number of threads and the machine's load.
    """

    def __init__(self, max_rows: int, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__({1: 1}, max_rows)
        self._clock = clock
        self._priors = [_prior_row_share(count) for count in range(max_rows)]  # by the number of requests
        self._row_shares = self._priors.copy()
        self._host_share = 0.0
        self._latest = SchedulerOutput()
        self._latest_start = 0.0
        self._plain_seconds: float | None = None  # None until the present batch has had a plain step

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        """Learn from the step that has just ended, and give the costs for the batch of `scheduled` next."""
        now = self._clock()
        ended = self._latest
        seconds = now - self._latest_start
        self._latest = scheduled
        self._latest_start = now
        num_requests = len(scheduled.chunks)
        # Once a request has left, the engine may have been idle.
        is_same_batch = len(ended.chunks) == num_requests and not scheduled.freed_indices
        had_prompts = ended.admissions or ended.encode_ahead
        if 0 < num_requests < self.max_rows and is_same_batch and not had_prompts:
            self._learn(ended, seconds)
        else:
            self._plain_seconds = None

    def seconds_for(self, num_rows: int) -> float:
        num_requests = len(self._latest.chunks)
        if num_rows == num_requests:
            return 1
        return 1 + self._host_share + self._row_shares[num_requests] * (num_rows - num_requests)

    def row_share(self, num_requests: int) -> float:
        return self._row_shares[num_requests]

    def _learn(self, ended: SchedulerOutput, seconds: float) -> None:
        num_requests = len(ended.chunks)
        num_further = ended.num_rows(can_roll_back=True) - num_requests
        if not num_further:
            self._plain_seconds = seconds
            self._host_share = _HOST_SECONDS / max(seconds, _HOST_SECONDS)
            observed = self._priors[num_requests]
            weight = _PRIOR_WEIGHT
        elif self._plain_seconds and num_further < self.max_rows:  # more are a prompt's
            rows_share = seconds / self._plain_seconds - 1 - self._host_share
            # A row costs no more than a mean one, and so a step that was held up counts for little.
            observed = min(max(rows_share / num_further, 0), 1 / num_requests)
            weight = _TIMING_WEIGHT
        else:
            return
        self._row_shares[num_requests] += weight * (observed - self._row_shares[num_requests])
