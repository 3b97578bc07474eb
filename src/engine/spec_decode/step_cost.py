"""How long a model's step takes on this device, by its number of rows."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from despina.engine.request import Prompt
from despina.engine.runner.dummy_steps import DummyBatch
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import SchedulerOutput

_MEASURED_ROWS = {"cpu": (1, 4, 8, 32), "cuda": (1, 4, 16, 64, 128, 256, 512)}
_REPEATS = 3
# The step that shows what keys cost.
_FAR_POSITION = 2048
_FAR_ROWS = 8
_OVERLAPPED_STEPS = 4
# Noise may hide what a row costs. So each row is charged this share of a mean row of the largest step too.
_LEAST_ROW_COST = 1 / 50

RunSteps = Callable[[list[SchedulerOutput]], object]  # runs them overlapped on every rank, and waits


class StepCost:
    """The `seconds` that a step takes, listed by its number of rows."""

    def __init__(
        self, points: Mapping[int, float], max_rows: int, per_key: float = 0, overlap_saves: float = 0
    ) -> None:
        """Draw lines through the measured `points`, which are seconds by rows, and on to `max_rows`.

        A row also costs `per_key` seconds for each token before it. A step that overlaps others is shorter
        by `overlap_saves`.
        """
        self.max_rows = max_rows
        self.per_key = per_key
        self.overlap_saves = overlap_saves
        rows = np.array([0, *points])
        measured = np.array([0, *points.values()])
        # More rows never take less time, so a point is lowered to the least of those after it.
        rising = np.minimum.accumulate(measured[::-1])[::-1]
        least_per_row = _LEAST_ROW_COST * measured[-1] / rows[-1]
        seconds = rising + rows * least_per_row

        all_rows = np.arange(max_rows + 1)
        last_slope = np.diff(seconds)[-1] / np.diff(rows)[-1]
        rows_past_last = (all_rows - rows[-1]).clip(min=0)
        listed = np.interp(all_rows, rows, seconds) + last_slope * rows_past_last
        self.seconds: list[float] = listed.tolist()

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        """Take note that `scheduled` is about to be planned. Costs that were measured at load ignore that."""

    def seconds_for(self, num_rows: int) -> float:
        """Return how long the step that is being planned takes with `num_rows`, but for its keys."""
        return self.seconds[num_rows]

    def row_share(self, num_requests: int) -> float:
        """Return what one more row costs, as a share of a step that decodes `num_requests`."""
        return self.seconds[num_requests + 1] / self.seconds[num_requests] - 1


class _Trial(NamedTuple):
    """Steps of one request that are timed together."""

    position: int  # of the first step's first row
    num_rows: int  # in each step. All but the first are proposals
    num_steps: int = 1


class _StepTimer:
    """Times `trials` on an idle runner."""

    def __init__(self, runner: ModelRunner, run_steps: RunSteps, trials: list[_Trial], max_rows: int) -> None:
        self._pool = runner.pool
        self._run_steps = run_steps
        self._trials = trials
        # Blocks repeat after the largest step, so no two rows of a step write to one slot.
        self._period = max(trial.num_rows for trial in trials)
        last_end = max(trial.position + trial.num_rows for trial in trials)
        self._num_positions = max(max_rows, last_end)
        # The tokens differ, so that they reach different experts.
        vocab_size = runner.model.decoder.spec.vocab_size
        rng = np.random.default_rng(0)
        token_ids = rng.integers(vocab_size // 8, vocab_size * 3 // 4, self._num_positions)
        self._token_ids = token_ids.tolist()

    def least_seconds(self) -> list[float]:
        """Return the least time that a step of each trial takes, in several rounds."""
        rounds = []
        for _ in range(_REPEATS):
            rounds.append([self._seconds_per_step(trial) for trial in self._trials])
        return np.min(rounds, axis=0).tolist()

    def _seconds_per_step(self, trial: _Trial) -> float:
        batch = DummyBatch(self._pool.layout, self._pool.num_blocks)
        batch.add(
            Prompt([]),
            output_ids=self._token_ids[: trial.position + 1],
            num_positions=self._num_positions,
            period=self._period,
        )
        self._run_steps([batch.step()])
        proposals = {}
        if trial.num_rows > 1:
            proposals[0] = self._token_ids[1 : trial.num_rows]
        steps = []
        for position in range(trial.position, trial.position + trial.num_steps):
            chunk = (0, position, position + trial.num_rows)
            steps.append(batch.step([chunk], proposals))

        start = time.perf_counter()
        self._run_steps(steps)
        elapsed = time.perf_counter() - start
        self._run_steps([batch.release()])
        return elapsed / trial.num_steps


def measure_step_cost(runner: ModelRunner, run_steps: RunSteps, max_rows: int) -> StepCost:
    """Time steps that check proposals on an idle `runner`."""
    device_type = runner.model.device.type
    overlaps = device_type == "cuda"
    last_position = runner.context_length - 1
    longest = min(max_rows, last_position)
    sizes = sorted({min(size, longest) for size in _MEASURED_ROWS[device_type]})
    far_rows = max(size for size in sizes if size <= _FAR_ROWS)
    far_position = min(_FAR_POSITION, last_position - far_rows)

    trials = [_Trial(position=0, num_rows=size) for size in sizes]
    trials.append(_Trial(far_position, far_rows))
    if overlaps:
        num_steps = min(_OVERLAPPED_STEPS, longest)
        trials.append(_Trial(position=0, num_rows=1, num_steps=num_steps))
    seconds = _StepTimer(runner, run_steps, trials, longest).least_seconds()

    points = dict(zip(sizes, seconds, strict=False))
    far_seconds = seconds[len(sizes)]
    seconds_for_keys = max(0, far_seconds - points[far_rows])
    # In a short context, the difference is mostly noise. It is then spread over more keys than there are.
    num_keys = far_rows * max(far_position, _FAR_POSITION // 8)
    overlap_saves = 0.0
    if overlaps:
        saved = max(0, points[1] - seconds[-1])
        overlap_saves = min(saved, min(points.values()) / 2)
    return StepCost(points, max_rows, seconds_for_keys / num_keys, overlap_saves)
