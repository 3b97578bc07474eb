"""What proposals cost, learned from the steps that serve requests, so that a load has nothing to measure."""

import time
from collections.abc import Callable

from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.spec_decode.step_cost import StepCost

# Until steps have been timed, this share of a step of one row is taken to be the row's arithmetic.
_PRIOR_ROW_SHARE = 0.2
_TIMING_WEIGHT = 0.2  # of the latest step with further rows
# Each step without any moves the estimate back to the prior, so that one which is too high is tested again.
_PRIOR_WEIGHT = 0.002


def _prior_row_cost(num_requests: int) -> float:
    """Return what one more row is assumed to cost, as a share of a step that decodes `num_requests`."""
    step_cost = 1 + _PRIOR_ROW_SHARE * (num_requests - 1)
    return _PRIOR_ROW_SHARE / step_cost


class LearnedCost(StepCost):
    """Costs in units of the latest step of plain decodes. It is for steps that do not overlap.

    It compares each step that has further rows with the last one of the same batch that had none. So it
    follows the length of the context, the number of threads and the machine's load.
    """

    def __init__(self, max_rows: int, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__({1: 1}, max_rows)
        self._clock = clock
        self._row_costs = [_prior_row_cost(count) for count in range(max_rows)]  # by the number of requests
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
        if not 0 < num_requests < self.max_rows:
            return
        # Once a request has left, the engine may have been idle.
        is_same_batch = len(ended.chunks) == num_requests and not scheduled.freed_indices
        if is_same_batch and not (ended.admissions or ended.encode_ahead):
            self._learn(ended, seconds)
        else:
            self._plain_seconds = None

    def seconds_for(self, num_rows: int) -> float:
        num_requests = len(self._latest.chunks)
        return 1 + self._row_costs[num_requests] * (num_rows - num_requests)

    def _learn(self, ended: SchedulerOutput, seconds: float) -> None:
        num_requests = len(ended.chunks)
        num_further = ended.num_rows(can_roll_back=True) - num_requests
        if not num_further:
            self._plain_seconds = seconds
            observed = _prior_row_cost(num_requests)
            weight = _PRIOR_WEIGHT
        elif self._plain_seconds and num_further < self.max_rows:  # more are a prompt's
            per_row = (seconds / self._plain_seconds - 1) / num_further
            # A row costs no more than a mean one, and so a step that was held up counts for little.
            observed = min(max(per_row, 0), 1 / num_requests)
            weight = _TIMING_WEIGHT
        else:
            return
        self._row_costs[num_requests] += weight * (observed - self._row_costs[num_requests])
