"""The runner's state for each running request, in tables that a whole batch can index at once."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.pool import KVPool
from despina.engine.request import LogitsProcessors, Pooling, Prompt, Request, Sampling
from despina.engine.scheduler.output import Admission, SchedulerOutput

_NO_LOGPROBS = -1
# The fields of a Sampling, in order.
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


def _sampling_row(sampling: Sampling) -> tuple[float, ...]:
    values = []
    for name in SAMPLING_ROW.names or ():
        value = getattr(sampling, name)
        values.append(_NO_LOGPROBS if value is None else value)
    return tuple(values)


def _is_plain_greedy(request: Request) -> bool:
    """Return whether `request` wants only each step's likeliest token."""
    if request.logits_processors:
        return False
    # Top-k, top-p and min-p always keep the likeliest token.
    sampling = replace(request.sampling, seed=0, top_k=0, top_p=1.0, min_p=0.0)
    return sampling == Sampling()


class RequestTable:
    """Has a row for each request index. The scheduler's outputs keep it up to date."""

    def __init__(self, max_num_reqs: int, context_length: int, pool: KVPool | None = None) -> None:
        """Make an empty table. Without a `pool`, it has no block tables."""

        def zeros(*row_shape: int) -> np.ndarray:
            return np.zeros((max_num_reqs, *row_shape), np.int32)

        self._pool = pool
        self.version = 0  # changes with the requests and their block tables

        # The tokens. One that is still on the device is a negative placeholder here; see DeviceTokens.
        self.token_ids = zeros(context_length + 1)  # a prompt that is pooled may fill the context
        self.num_tokens = zeros()
        self.num_prompt_tokens = zeros()
        self.proposals: dict[int, list[int]] = {}  # this step's. In `token_ids`, they follow `num_tokens`
        self.unsettled: set[int] = set()  # the requests whose proposals the step in flight checks
        # In a draft model's table, the tokens from here on are its own guesses.
        self.draft_starts = np.full(max_num_reqs, context_length, np.int32)
        # Output tokens that such a table lacks. They count towards the sampler's noise.
        self.num_earlier_outputs = zeros()

        # For the decoder.
        self.prompts: dict[int, Prompt] = {}
        self.block_tables: list[BlockTables] = []  # for each KV group
        if pool:
            self.block_tables = pool.new_block_tables(max_num_reqs, context_length)
        self.adapters = zeros()
        # What the prompt leaves for the output tokens.
        self.last_cross_view = zeros(3)  # a CrossView's `key_start`, `key_end` and `runs_mlp`
        self.last_position_shifts = zeros(3)

        # For the sampler.
        self.sampling = np.zeros(max_num_reqs, SAMPLING_ROW)
        self.logits_processors: dict[int, LogitsProcessors] = {}
        self.num_prompt_logprobs: dict[int, int] = {}  # of the requests whose prompt is to be scored
        self.plain_greedy: set[int] = set()  # the requests that want only each step's likeliest token
        self.poolings: dict[int, Pooling] = {}  # of the requests that want vectors or scores

    def apply(self, scheduled: SchedulerOutput) -> None:
        """Make the changes that come before the step `scheduled`."""
        if scheduled.admissions or scheduled.new_blocks:
            self.version += 1
        for req_index in scheduled.rewound:
            self.num_tokens[req_index] -= 1
        for req_index in scheduled.freed_indices:
            self._free(req_index)
        for admission in scheduled.admissions:
            self._admit(admission)
        for (req_index, group), new_blocks in groupby(scheduled.new_blocks, key=lambda block: block[:2]):
            page_ids = self._pages_of(group, [block_id for _, _, block_id in new_blocks])
            self.block_tables[group].append(req_index, page_ids)
        self.set_proposals(scheduled.proposals)

    def set_proposals(self, proposals: dict[int, list[int]]) -> None:
        """Write `proposals` after their requests' tokens. They do not count towards `num_tokens`."""
        self.proposals = proposals
        for req_index, token_ids in proposals.items():
            start = self.num_tokens[req_index]
            self._write(req_index, start, token_ids)

    def has_proposals(self, req_indices: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Return whether each of `req_indices` has at least its entry of `depths` in proposals."""
        lengths = [len(token_ids) for token_ids in self.proposals.values()]
        counts = np.zeros_like(self.num_tokens)
        counts[list(self.proposals)] = lengths
        return depths <= counts[req_indices]

    def settle(self, req_index: int, further_ids: list[int]) -> None:
        """Append the tokens that accepted proposals gave, unless the request has left since."""
        if req_index not in self.unsettled:
            return
        self.unsettled.remove(req_index)
        start = self.num_tokens[req_index]
        self.num_tokens[req_index] = self._write(req_index, start, further_ids)

    def begin_draft(self, req_index: int, start: int, token_ids: list[int]) -> None:
        """Replace the request's tokens from `start` on by the target's `token_ids`."""
        end = self._write(req_index, start, token_ids)
        self.num_tokens[req_index] = end
        self.draft_starts[req_index] = end

    def append_uncertain(self, req_index: int, token_id: int) -> None:
        """Append a token that is sampled from, but over which no recurrent state is saved."""
        position = self.num_tokens[req_index]
        self.num_tokens[req_index] = self._write(req_index, position, [token_id])

    def append_placeholders(self, req_indices: np.ndarray) -> np.ndarray:
        """Append a placeholder to each of `req_indices`, for its sampled token. Return their positions."""
        positions = self.num_tokens[req_indices]
        sampled_rows = np.arange(len(req_indices))
        self.token_ids[req_indices, positions] = ~sampled_rows
        self.num_tokens[req_indices] += 1
        return positions

    def fill_placeholders(
        self, req_indices: np.ndarray, positions: np.ndarray, token_ids: np.ndarray
    ) -> None:
        """Replace placeholders by the sampled `token_ids`, unless another request has taken the row."""
        stored = self.token_ids[req_indices, positions]
        is_placeholder = stored < 0
        self.token_ids[req_indices, positions] = np.where(is_placeholder, token_ids, stored)

    def output_ids(self, req_index: int, depth: int = 0) -> np.ndarray:
        """Return the request's output, followed by `depth` of its proposals."""
        start = self.num_prompt_tokens[req_index]
        end = self.num_tokens[req_index] + depth
        return self.token_ids[req_index, start:end]

    def _write(self, req_index: int, start: int, token_ids: list[int]) -> int:
        """Write `token_ids` from `start` on, and return where they end."""
        end = start + len(token_ids)
        self.token_ids[req_index, start:end] = token_ids
        return end

    def _pages_of(self, group: int, block_ids: list[int]) -> np.ndarray:
        assert self._pool is not None
        return self._pool.pages_of(group, block_ids)

    def _free(self, req_index: int) -> None:
        del self.prompts[req_index]
        self.logits_processors.pop(req_index, None)
        self.num_prompt_logprobs.pop(req_index, None)
        self.poolings.pop(req_index, None)
        self.unsettled.discard(req_index)
        self.adapters[req_index] = 0

    def _admit(self, admission: Admission) -> None:
        req_index = admission.req_index
        request = admission.request
        prompt = request.prompt

        # The tokens.
        token_ids = prompt.token_ids + admission.output_ids
        self.num_tokens[req_index] = self._write(req_index, 0, token_ids)
        self.num_prompt_tokens[req_index] = len(prompt.token_ids)

        # For the decoder.
        self.prompts[req_index] = prompt
        for group, block_ids in enumerate(admission.block_ids):
            page_ids = self._pages_of(group, block_ids)
            self.block_tables[group].assign(req_index, page_ids)
        self.adapters[req_index] = request.adapter
        if prompt.cross:
            view = prompt.cross.views[-1]
            self.last_cross_view[req_index] = (view.key_start, view.key_end, view.runs_mlp)
        else:
            self.last_cross_view[req_index] = 0
        if prompt.position_shifts is not None:
            self.last_position_shifts[req_index] = prompt.position_shifts[:, -1]
        else:
            self.last_position_shifts[req_index] = 0

        # For the sampler.
        self.sampling[req_index] = _sampling_row(request.sampling)
        if request.pooling:
            self.poolings[req_index] = request.pooling
        if request.logits_processors:
            self.logits_processors[req_index] = request.logits_processors
        if request.num_prompt_logprobs is not None and not admission.output_ids:
            self.num_prompt_logprobs[req_index] = request.num_prompt_logprobs
        if _is_plain_greedy(request):
            self.plain_greedy.add(req_index)
        else:
            self.plain_greedy.discard(req_index)
