"""The scheduler's output for one step, and the model runner's. Plain data.

A running request has a request index: its row in the runner's request table. The table keeps each request's
tokens and blocks, so a scheduler output carries only what changed.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from despina.engine.kv_cache.copy_jobs import CopyJob
from despina.engine.kv_cache.manager import NewBlock
from despina.engine.request import MediaItem, RankedToken, Request
from despina.errors import DespinaError


class Admission(NamedTuple):
    """A request that starts to run, or starts again after a preemption."""

    req_index: int
    request: Request
    output_ids: list[int]  # not empty after a preemption
    block_ids: list[list[int]]  # for each KV group


Chunk = tuple[int, int, int]  # request index, start, end; a plain tuple, as each request makes one per step
DRAFTED = -1  # stands for a proposed token that only the device knows yet
NO_PROPOSAL = -2  # in place of a proposed token. It differs from the -1 of a row that could not be sampled


class Premise(NamedTuple):
    """The tokens that the host expects from the step in flight, and where the first of them will stand."""

    position: int
    token_ids: list[int]


@dataclass(slots=True)
class SchedulerOutput:
    """One step: the changes to the runner's request table, and the chunks to compute."""

    number: int = 0
    # The request indices that have become free. The runner applies them before the admissions.
    freed_indices: list[int] = field(default_factory=list)
    # The requests whose last sampled token is void. They are sampled again.
    rewound: list[int] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[NewBlock] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    # By request index: tokens to check, for speculative decoding. They are the last rows of its chunk.
    proposals: dict[int, list[int]] = field(default_factory=dict)
    # By request index: how many proposals the step in flight checks. This step's chunk stands where it would
    # if none were accepted. The runner moves it on by one position for each that is.
    unsettled: dict[int, int] = field(default_factory=dict)
    # By request index: what its proposals follow. They are withdrawn if the step in flight differs.
    premises: dict[int, Premise] = field(default_factory=dict)
    # The rows of the requests that sit this step out. No other takes them, so that the next step has room.
    num_held_rows: int = 0
    # Media that the next prompt chunk waits for, and how much work to spend on them in this step, in tokens.
    encode_ahead: list[MediaItem] = field(default_factory=list)
    encoder_budget: float = 0
    copy_jobs: list[CopyJob] = field(default_factory=list)

    def num_rows(self, *, can_roll_back: bool) -> int:
        """Count the rows that are taken. If the cache cannot roll back, the proposals in flight run again."""
        num_rows = self.num_held_rows
        for _, start, end in self.chunks:
            num_rows += end - start
        if not can_roll_back:
            num_rows += sum(self.unsettled.values())
        return num_rows

    def withdraw(self, req_index: int) -> None:
        """Take a request's chunk and new blocks out of this step. The lists are changed in place."""
        self.chunks[:] = [chunk for chunk in self.chunks if chunk[0] != req_index]
        self.new_blocks[:] = [block for block in self.new_blocks if block[0] != req_index]
        self.unsettled.pop(req_index, None)


@dataclass(slots=True)
class ModelRunnerOutput:
    """A step's results, by request index. A chunk yields a token if it ends at its request's last token."""

    token_ids: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, list[RankedToken]] = field(default_factory=dict)
    # For each position of a chunk, the logprobs of the prompt's next token.
    prompt_logprobs: dict[int, list[list[RankedToken]]] = field(default_factory=dict)
    pooled: dict[int, np.ndarray] = field(default_factory=dict)
    failures: dict[int, DespinaError] = field(default_factory=dict)
    # One further token, with its logprobs, for each proposal that was accepted.
    further: dict[int, list[tuple[int, list[RankedToken] | None]]] = field(default_factory=dict)
