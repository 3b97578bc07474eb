"""Steps that no scheduler made: for the proof, the warm-up, the profile run and the timing of steps."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.request import Pooling, Prompt, Request, Sampling
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.step import Step, StepResult
from despina.engine.scheduler.output import Admission, Chunk, ModelRunnerOutput, SchedulerOutput

_GREEDY = Sampling()


def dummy_poolings(model: Model) -> list[Pooling]:
    """Return a pooling of all the tokens for each of `model`'s tasks."""
    return [Pooling(task, reads_all_tokens=True) for task in model.pooler.heads]


class DummyBatch:
    """Made-up requests for an idle runner, and the steps that run them.

    The requests take the pool's blocks in turn, and start over when none is left. So any batch fits a pool of
    one block. Its results are then garbage, which is enough to compile kernels or to measure memory.
    """

    def __init__(self, layout: KVLayout, num_blocks: int = 1) -> None:
        self._groups = layout.groups
        self._block_ids = cycle(range(num_blocks))
        self._admissions: list[Admission] = []
        self._num_admitted = 0

    def add(
        self,
        prompt: Prompt,
        sampling: Sampling = _GREEDY,
        *,
        output_ids: Sequence[int] = (),
        num_positions: int | None = None,
        period: int | None = None,
        pooling: Pooling | None = None,
    ) -> None:
        """Add a request, which gets the next request index, from 0 on.

        It has blocks for `num_positions`, or by default for its prompt and `output_ids`. With a `period`,
        its block tables repeat the blocks of that many tokens. A step far into the request then reads keys
        that an early step has written.
        """
        if num_positions is None:
            num_positions = len(prompt.token_ids) + len(output_ids)
        tables = []
        for group in self._groups:
            length = group.num_blocks(num_positions, prompt.num_cross_keys)
            num_distinct = group.num_kept_blocks(period or num_positions, prompt.num_cross_keys)
            own_ids = list(islice(self._block_ids, num_distinct))
            entries = np.array(own_ids, np.int64).reshape(-1, group.kind.width)
            in_runs = entries.repeat(group.save_stride, axis=0).ravel().tolist()
            table = islice(cycle(in_runs), length)
            tables.append(list(table))
        req_index = len(self._admissions)
        request = Request(req_index, prompt, max_tokens=1, sampling=sampling, pooling=pooling)
        self._admissions.append(Admission(req_index, request, list(output_ids), tables))

    def step(
        self, chunks: Sequence[Chunk] = (), proposals: dict[int, list[int]] | None = None
    ) -> SchedulerOutput:
        """Return a step of `chunks`. It also admits the requests that were added since the last step."""
        admissions = self._admissions[self._num_admitted :]
        self._num_admitted = len(self._admissions)
        return SchedulerOutput(admissions=admissions, chunks=list(chunks), proposals=proposals or {})

    def prefill(self) -> SchedulerOutput:
        """Return a step that computes all the prompts whole."""
        chunks = []
        for admission in self._admissions:
            length = len(admission.request.prompt.token_ids)
            chunks.append((admission.req_index, 0, length))
        return self.step(chunks)

    def release(self) -> SchedulerOutput:
        """Return a step that frees all the requests, so that the runner is idle again."""
        return SchedulerOutput(freed_indices=list(range(len(self._admissions))))


def run_steps(runner: ModelRunner, steps: Sequence[SchedulerOutput]) -> ModelRunnerOutput:
    """Run `steps` overlapped, and return the output of the last."""
    result = StepResult()
    for scheduled in steps:
        result = runner.launch(Step(scheduled))
    return result.collect()


@torch.inference_mode()
def all_logits(runner: ModelRunner, scheduled: SchedulerOutput) -> Tensor:
    """Run a step, and return the logits of all its rows on the host. Chunks of one token come first."""
    result = runner.launch(Step(scheduled, wants_hidden_states=True))
    result.collect()
    assert result.hidden_states
    return runner.model.decoder.logits(result.hidden_states.rows).cpu()
