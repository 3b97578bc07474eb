"""What the runner remembers of each running request, in tables that a whole batch can index at once."""

from collections.abc import Callable, Sequence

import numpy as np

from despina.engine.scheduler.output import Admission, StepPlan
from despina.engine.scheduler.request import Prompt, TokenRules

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


class BlockTables:
    """One list of blocks for each seat."""

    def __init__(self, num_seats: int, width: int) -> None:
        self.ids = np.zeros((num_seats, width), np.int32)
        self._lengths = np.zeros(num_seats, np.int32)

    def assign(self, seat: int, block_ids: Sequence[int] | np.ndarray) -> None:
        if (missing := len(block_ids) - self.ids.shape[1]) > 0:
            self.ids = np.pad(self.ids, [(0, 0), (0, missing)])
        self.ids[seat, : len(block_ids)] = block_ids
        self._lengths[seat] = len(block_ids)

    def append(self, seat: int, block_id: int) -> None:
        self.ids[seat, self._lengths[seat]] = block_id
        self._lengths[seat] += 1

    def slots(self, seats: np.ndarray | int, indices: np.ndarray, block_size: int) -> np.ndarray:
        return self.ids[seats, indices // block_size] * block_size + indices % block_size

    def joined(self, seats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The seats' lists end to end, and where each starts."""
        lengths = self._lengths[seats]
        width = lengths.max()
        return self.ids[seats, :width][np.arange(width) < lengths[:, None]], lengths.cumsum() - lengths


class Seats:
    def __init__(
        self,
        num_seats: int,
        context_length: int,
        block_size: int,
        cross_pages_of: Callable[[Sequence[int]], np.ndarray] = np.array,
    ) -> None:
        self._pages_of = cross_pages_of
        self.prompts: dict[int, Prompt] = {}
        # A token that is still on the device stands here as `~row`, its row among the last step's samples.
        self.token_ids = np.zeros((num_seats, context_length), np.int32)
        self.num_tokens = np.zeros(num_seats, np.int32)
        self.num_prompt_tokens = np.zeros(num_seats, np.int32)
        self.blocks = BlockTables(num_seats, -(-context_length // block_size))
        self.cross_pages = BlockTables(num_seats, 0)
        self.last_cross_view = np.zeros((num_seats, 3), np.int32)  # a CrossView, less its position
        self.last_position_shifts = np.zeros((num_seats, 3), np.int32)
        self.sampling = np.zeros(num_seats, SAMPLING_ROW)
        self.rules: dict[int, TokenRules] = {}
        self.adapters = np.zeros(num_seats, np.int32)
        self.embeds = np.zeros(num_seats, bool)

    def apply(self, plan: StepPlan) -> None:
        for seat in plan.vacated:
            del self.prompts[seat]
            self.rules.pop(seat, None)
            self.adapters[seat] = 0
        for admission in plan.admissions:
            self._admit(admission)
        for seat, block_id in plan.new_blocks:
            self.blocks.append(seat, block_id)

    def await_tokens(self, seats: np.ndarray) -> np.ndarray:
        """Give each seat one more token, not yet known to the host. Returns their positions."""
        positions = self.num_tokens[seats]
        self.token_ids[seats, positions] = ~np.arange(len(seats))
        self.num_tokens[seats] += 1
        return positions

    def fill_tokens(self, seats: np.ndarray, positions: np.ndarray, token_ids: np.ndarray) -> None:
        stored = self.token_ids[seats, positions]  # a token of the seat's next request, if it has one by now
        self.token_ids[seats, positions] = np.where(stored < 0, token_ids, stored)

    def output_ids(self, seat: int) -> np.ndarray:
        return self.token_ids[seat, self.num_prompt_tokens[seat] : self.num_tokens[seat]]

    def _admit(self, admission: Admission) -> None:
        seat, request = admission.seat, admission.request
        prompt, sampling = request.prompt, request.sampling
        token_ids = prompt.token_ids + admission.output_ids
        self.prompts[seat] = prompt
        self.token_ids[seat, : len(token_ids)] = token_ids
        self.num_tokens[seat] = len(token_ids)
        self.num_prompt_tokens[seat] = len(prompt.token_ids)
        self.blocks.assign(seat, admission.block_ids)
        self.cross_pages.assign(seat, self._pages_of(admission.cross_block_ids))
        self.last_cross_view[seat] = prompt.cross.views[-1][1:] if prompt.cross else 0
        shifts = prompt.position_shifts
        self.last_position_shifts[seat] = 0 if shifts is None else shifts[:, -1]
        self.adapters[seat], self.embeds[seat] = request.adapter, request.embeds
        if request.rules:
            self.rules[seat] = request.rules
        options = (getattr(sampling, name) for name in SAMPLING_ROW.names or ())
        self.sampling[seat] = tuple(-1 if option is None else option for option in options)
