"""How long a model's step takes on this device, by its number of rows."""

import time
from collections.abc import Callable, Mapping
from itertools import cycle, islice

import numpy as np

from despina.engine.kv_cache.pool import KVPool
from despina.engine.request import Prompt, Request
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import Admission, SchedulerOutput

_MEASURED_ROWS = {"cpu": (1, 4, 8, 32), "cuda": (1, 4, 16, 64, 128, 256, 512)}
_REPEATS = 3
_FAR_POSITION, _FAR_ROWS = 2048, 8  # of the step that shows what keys cost
_OVERLAPPED_STEPS = 4


class StepCost:
    """A list of seconds by rows, with lines through the measured `points`."""

    def __init__(
        self, points: Mapping[int, float], max_rows: int, per_key: float = 0, overlap_saves: float = 0
    ) -> None:
        """A row also costs `per_key` for each token before it. A step that overlaps others is shorter."""
        self.per_key = per_key
        self.overlap_saves = overlap_saves
        rows = np.array([0, *points])
        seconds = np.array([0, *points.values()])
        # Noise may hide a row's cost, but there always is one. And more rows never take less time.
        seconds = np.minimum.accumulate(seconds[::-1])[::-1] + rows * seconds[-1] / rows[-1] / 50
        slope = (seconds[-1] - seconds[-2]) / (rows[-1] - rows[-2])
        wanted = np.arange(max_rows + 1)
        self.seconds: list[float] = (
            np.interp(wanted, rows, seconds) + slope * (wanted - rows[-1]).clip(0)
        ).tolist()


def _repeating_tables(pool: KVPool, period: int, length: int) -> list[list[int]]:
    """Return block tables for `length` tokens. They repeat the blocks of their first `period` tokens.

    So a far step reads keys that have been written, and no two rows of a step write to one slot.
    """
    block_ids = cycle(range(pool.num_blocks))
    tables = []
    for group in pool.layout.groups:
        own_ids = list(islice(block_ids, group.num_blocks(period)))
        num_blocks = group.num_blocks(length)
        tables.append(list(islice(cycle(own_ids), num_blocks)))
    return tables


def measure_step_cost(
    runner: ModelRunner, execute: Callable[[list[SchedulerOutput]], object], max_rows: int
) -> StepCost:
    """Time steps that check proposals on an idle `runner`. `execute` runs some on every rank, overlapped."""
    longest = min(max_rows, runner.context_length - 1)
    vocab_size = runner.model.decoder.spec.vocab_size
    sizes = sorted({min(size, longest) for size in _MEASURED_ROWS[runner.model.device.type]})
    far_rows = max(size for size in sizes if size <= _FAR_ROWS)
    far = min(_FAR_POSITION, runner.context_length - 1 - far_rows)
    # Tokens that differ, so that they reach different experts.
    tokens = np.random.default_rng(0).integers(vocab_size // 8, vocab_size * 3 // 4, far + longest).tolist()
    last_end = max(longest, far + far_rows)  # of any step below, and so within the context
    tables = _repeating_tables(runner.pool, period=max(sizes), length=last_end)

    def seconds(position: int, steps: list[SchedulerOutput]) -> float:
        admission = Admission(0, Request(0, Prompt([]), 1), tokens[: position + 1], tables)
        execute([SchedulerOutput(admissions=[admission])])
        start = time.perf_counter()
        execute(steps)
        elapsed = time.perf_counter() - start
        execute([SchedulerOutput(freed_indices=[0])])
        return elapsed / len(steps)

    def checking(position: int, size: int) -> list[SchedulerOutput]:
        proposals = {0: tokens[1:size]} if size > 1 else {}
        return [SchedulerOutput(chunks=[(0, position, position + size)], proposals=proposals)]

    trials = [(0, checking(0, size)) for size in sizes] + [(far, checking(far, far_rows))]
    if overlaps := runner.model.device.type == "cuda":
        trials.append(
            (0, [step for at in range(min(_OVERLAPPED_STEPS, longest)) for step in checking(at, 1)])
        )
    least = np.min([[seconds(*trial) for trial in trials] for _ in range(_REPEATS)], axis=0).tolist()
    points = dict(zip(sizes, least, strict=False))
    per_key = max(0, least[len(sizes)] - points[far_rows]) / (far_rows * max(far, _FAR_POSITION // 8))
    saved = min(max(0, points[1] - least[-1]), min(points.values()) / 2) if overlaps else 0
    return StepCost(points, max_rows, per_key, saved)
