"""What goes into a runner for one step, and what comes out.

A step is launched without waiting for the device, so its result has two parts. The fields of `StepResult` are
known at the launch, and may refer to tensors that the device is still computing. The tokens reach the host
later, through `StepResult.collect`. When steps overlap, that is called after the next step's launch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from despina.engine.runner.samples import Samples
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput


class Step(NamedTuple):
    """All that a runner needs for one step."""

    scheduled: SchedulerOutput
    # [request indices, tokens], on the device: the tokens of the proposals that are DRAFTED in `scheduled`.
    drafts: Tensor | None = None
    wants_hidden_states: bool = False  # of all the rows, and not only of the sampled ones


class HiddenStates(NamedTuple):
    """The final hidden states of all of a step's rows. A graph's next replay overwrites them."""

    chunks: np.ndarray  # [chunks, 4]: the fields of a PromptChunk, for decodes too
    rows: Tensor

    def shifted(self, shifts: dict[int, int]) -> "HiddenStates":
        """Move each chunk on by the number of positions that `shifts` gives for its request index."""
        chunks = []
        for req_index, start, end, row_offset in self.chunks.tolist():
            shift = shifts.get(req_index, 0)
            chunks.append((req_index, start + shift, end + shift, row_offset - shift))
        return HiddenStates(np.array(chunks), self.rows)


class SampledFrom(NamedTuple):
    """The hidden state of each sampled request's last token, before any proposals."""

    req_indices: np.ndarray
    hidden: Tensor


class StepResult(NamedTuple):
    """All that a step yields. A step without chunks yields the defaults."""

    # Waits for the device, and returns the tokens and all else for the scheduler. It may be called again.
    collect: Callable[[], ModelRunnerOutput] = ModelRunnerOutput
    samples: Samples | None = None  # the tokens on the device, and the proposals that were really checked
    sampled_from: SampledFrom | None = None
    unsampled: tuple[int, ...] = ()  # the requests whose grammar was too slow, which have to be rewound
    hidden_states: HiddenStates | None = None  # if the step wanted them
    ended_jobs: dict[int, bool] | None = None  # by a copy job's number: whether it has succeeded
