"""The runner of a draft model. No scheduler drives it, and its requests' tokens are the target's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.step import Step, StepResult
from despina.engine.scheduler.output import Admission, Chunk, ModelRunnerOutput, SchedulerOutput

NewBlocks = list[tuple[int, int, int]]  # as in a SchedulerOutput


class Guesses(NamedTuple):
    """The sampled rows of a step that the host does not wait for."""

    rows: np.ndarray  # their numbers among all of the step's rows
    req_indices: np.ndarray
    depths: np.ndarray
    hidden: Tensor
    token_ids: Tensor


class DraftRunner(ModelRunner):
    """A runner whose requests are rewritten between steps, as the target accepts or rejects their drafts."""

    @property
    def tokens_ahead(self) -> Tensor:
        """By request index, on the device: the tokens that follow those that the host knows."""
        return self._device_tokens.ahead

    def admit(self, admission: Admission, num_earlier_outputs: int) -> None:
        """Add a request that lacks `num_earlier_outputs` of the target's. They count towards its noise."""
        self.request_table.apply(SchedulerOutput(admissions=[admission]))
        self.request_table.num_earlier_outputs[admission.req_index] = num_earlier_outputs

    def free(self, req_index: int) -> None:
        self.request_table.apply(SchedulerOutput(freed_indices=[req_index]))

    def rewrite(self, req_index: int, start: int, token_ids: list[int], new_blocks: NewBlocks) -> None:
        """Replace a request's tokens from `start` on by the target's `token_ids`, and give it more blocks."""
        self.request_table.apply(SchedulerOutput(new_blocks=new_blocks))
        self.request_table.begin_draft(req_index, start, token_ids)

    def append_tokens_ahead(self, req_index: int, count: int) -> None:
        """Append the first `count` of a request's `tokens_ahead`. A step samples after each of them."""
        first, *others = self._device_tokens.placeholders_ahead(req_index, count)
        self.request_table.append_uncertain(req_index, first)
        self.request_table.set_proposals({req_index: others})

    def launch_chunks(self, chunks: list[Chunk]) -> StepResult:
        return self.launch(Step(SchedulerOutput(chunks=chunks)))

    @torch.inference_mode()
    def guess(self, chunks: list[Chunk]) -> Guesses:
        """Queue a step, and leave its tokens on the device. Call this inside `without_waiting`."""
        scheduled = SchedulerOutput(chunks=chunks)
        layout = self._layout(scheduled)
        sampled_rows = self.transfer.upload(layout.sampled_rows)
        hidden = self._forward(scheduled, layout, {}, sampled_rows)
        logits = self.model.decoder.logits(hidden)
        sampled = self._sampler.sample(logits, layout.sampled_requests, {}, layout.depths)
        return Guesses(
            rows=layout.sampled_rows,
            req_indices=layout.sampled_requests,
            depths=layout.depths,
            hidden=hidden,
            token_ids=sampled.token_ids,
        )

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """Queue any number of guesses as one step, which has one pinned buffer and no output."""
        self.transfer.next_step()
        yield
        self._await_last_step()  # so that the next step may have its buffer
        wait = self.transfer.download([])

        def collect() -> ModelRunnerOutput:
            wait()
            return ModelRunnerOutput()

        self._collect_last = collect
