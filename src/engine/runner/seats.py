"""What the runner remembers of each running request, in tables that a whole batch can index at once."""

from dataclasses import astuple, replace

import numpy as np

from despina.engine.core.plan import Admission, StepPlan
from despina.engine.core.request import Prompt

# The fields of core.request.Sampling, in order. No logprobs is -1.
SAMPLING_ROW = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int64),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("seed", np.int64),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
        ("num_logprobs", np.int64),
    ]
)


class Seats:
    def __init__(self, num_seats: int, context_length: int, block_size: int) -> None:
        self.prompts: dict[int, Prompt] = {}
        self.token_ids = np.zeros((num_seats, context_length), np.int32)
        self.num_tokens = np.zeros(num_seats, np.int32)
        self.num_prompt_tokens = np.zeros(num_seats, np.int32)
        self.block_ids = np.zeros((num_seats, -(-context_length // block_size)), np.int32)
        self.num_blocks = np.zeros(num_seats, np.int32)
        self.sampling = np.zeros(num_seats, SAMPLING_ROW)

    def apply(self, plan: StepPlan) -> None:
        for seat in plan.vacated:
            del self.prompts[seat]
        for admission in plan.admissions:
            self._admit(admission)
        for seat, block_id in plan.new_blocks:
            self.block_ids[seat, self.num_blocks[seat]] = block_id
            self.num_blocks[seat] += 1

    def append(self, seats: np.ndarray, token_ids: np.ndarray) -> None:
        self.token_ids[seats, self.num_tokens[seats]] = token_ids
        self.num_tokens[seats] += 1

    def _admit(self, admission: Admission) -> None:
        seat, request, output_ids, block_ids = admission
        token_ids = request.prompt.token_ids + output_ids
        self.prompts[seat] = request.prompt
        self.token_ids[seat, : len(token_ids)] = token_ids
        self.num_tokens[seat] = len(token_ids)
        self.num_prompt_tokens[seat] = len(request.prompt.token_ids)
        self.block_ids[seat, : len(block_ids)] = block_ids
        self.num_blocks[seat] = len(block_ids)
        sampling = request.sampling
        self.sampling[seat] = astuple(
            replace(sampling, num_logprobs=-1) if sampling.num_logprobs is None else sampling
        )
