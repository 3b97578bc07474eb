"""How long a model's step takes on this device, by its number of rows."""

import time
from collections.abc import Callable, Mapping

import numpy as np

from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import Admission, SchedulerOutput
from despina.engine.scheduler.request import Prompt, Request

_MEASURED_ROWS = {"cpu": (1, 4, 8, 32), "cuda": (1, 4, 16, 64, 128, 256, 512)}
_REPEATS = 3


class StepCost:
    """A list of seconds by rows, with lines through the measured `points`."""

    def __init__(self, points: Mapping[int, float], max_rows: int) -> None:
        rows, seconds = np.array([0, *points]), np.array([0, *points.values()])
        # Noise may hide a row's cost, but there always is one. And more rows never take less time.
        seconds = np.minimum.accumulate(seconds[::-1])[::-1] + rows * seconds[-1] / rows[-1] / 50
        slope = (seconds[-1] - seconds[-2]) / (rows[-1] - rows[-2])
        wanted = np.arange(max_rows + 1)
        self.seconds: list[float] = (
            np.interp(wanted, rows, seconds) + slope * (wanted - rows[-1]).clip(0)
        ).tolist()


def measure_step_cost(
    runner: ModelRunner, execute: Callable[[SchedulerOutput], object], max_rows: int
) -> StepCost:
    """Time steps that check proposals on an idle `runner`, in block 0. `execute` runs one on every rank."""
    longest, vocab_size = min(max_rows, runner.context_length - 1), runner.model.decoder.spec.vocab_size
    sizes = sorted({min(size, longest) for size in _MEASURED_ROWS[runner.model.device.type]})
    # Tokens that differ, so that they reach different experts.
    first, *tokens = np.random.default_rng(0).integers(vocab_size // 8, vocab_size * 3 // 4, longest).tolist()
    tables = [[0] * group.num_blocks(0 if group.is_cross else longest) for group in runner.pool.layout.groups]
    admission, points = Admission(0, Request(0, Prompt([]), 1), [first], tables), dict.fromkeys(sizes, np.inf)
    for size in sizes * _REPEATS:
        execute(SchedulerOutput(admissions=[admission]))
        proposals, start = {0: tokens[: size - 1]} if size > 1 else {}, time.perf_counter()
        execute(SchedulerOutput(chunks=[(0, 0, size)], proposals=proposals))
        points[size] = min(points[size], time.perf_counter() - start)
        execute(SchedulerOutput(freed_indices=[0]))
    return StepCost(points, max_rows)
