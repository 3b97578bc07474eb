"""The runner's state for each running request, in tables that a whole batch can index at once."""

from dataclasses import replace

import numpy as np

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.pool import KVPool
from despina.engine.request import LogitsProcessors, Prompt, Sampling
from despina.engine.scheduler.output import Admission, SchedulerOutput

# The fields of scheduler.request.Sampling, in order. No logprobs is -1.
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


class RequestTable:
    def __init__(self, max_num_reqs: int, context_length: int, pool: KVPool | None = None) -> None:
        """Make an empty table. Without a `pool`, it has no block tables."""
        self._pool = pool
        self.prompts: dict[int, Prompt] = {}
        # A token that is still on the device is a placeholder here; see DeviceTokens.
        self.token_ids = np.zeros((max_num_reqs, context_length), np.int32)
        self.num_tokens = np.zeros(max_num_reqs, np.int32)
        self.num_prompt_tokens = np.zeros(max_num_reqs, np.int32)
        self.proposals: dict[int, list[int]] = {}  # this step's. In `token_ids`, they follow `num_tokens`
        self.unsettled: set[int] = set()  # the requests whose proposals the step in flight checks
        # In a draft model's table, the tokens from here on are its own guesses.
        self.draft_starts = np.full(max_num_reqs, context_length, np.int32)
        # Output tokens that such a table lacks. They count towards the sampler's noise.
        self.num_earlier_outputs = np.zeros(max_num_reqs, np.int32)
        self.block_tables: list[BlockTables] = []  # for each KV group
        if pool:
            self.block_tables = pool.new_block_tables(max_num_reqs, context_length)
        self.last_cross_view = np.zeros((max_num_reqs, 3), np.int32)  # a CrossView, less its position
        self.last_position_shifts = np.zeros((max_num_reqs, 3), np.int32)
        self.sampling = np.zeros(max_num_reqs, SAMPLING_ROW)
        self.logits_processors: dict[int, LogitsProcessors] = {}
        self.num_prompt_logprobs: dict[int, int] = {}  # of the requests whose prompt is to be scored
        self.plain_greedy: set[int] = set()  # the requests that want only each step's likeliest token
        self.version = 0  # changes with the requests and their block tables
        self.adapters = np.zeros(max_num_reqs, np.int32)
        self.embedding_sizes = np.zeros(max_num_reqs, np.int32)

    def apply(self, scheduled: SchedulerOutput) -> None:
        self.version += bool(scheduled.admissions or scheduled.new_blocks)
        for req_index in scheduled.rewound:
            self.num_tokens[req_index] -= 1
        for req_index in scheduled.freed_indices:
            del self.prompts[req_index]
            self.logits_processors.pop(req_index, None)
            self.num_prompt_logprobs.pop(req_index, None)
            self.unsettled.discard(req_index)
            self.adapters[req_index] = 0
        for admission in scheduled.admissions:
            self._admit(admission)
        for req_index, group, block_id in scheduled.new_blocks:
            self.block_tables[group].append(req_index, self._pages_of(group, [block_id]))
        self.set_proposals(scheduled.proposals)

    def set_proposals(self, proposals: dict[int, list[int]]) -> None:
        self.proposals = proposals
        for req_index, token_ids in proposals.items():
            self._write(req_index, self.num_tokens[req_index], token_ids)

    def has_proposals(self, req_indices: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Return whether each of `req_indices` has at least its entry of `depths` in proposals."""
        counts = np.zeros_like(self.num_tokens)
        counts[list(self.proposals)] = [len(token_ids) for token_ids in self.proposals.values()]
        return depths <= counts[req_indices]

    def settle(self, req_index: int, further_ids: list[int]) -> None:
        """Append the tokens that accepted proposals gave, unless the request has left since."""
        if req_index in self.unsettled:
            self.unsettled.remove(req_index)
            self.num_tokens[req_index] = self._write(req_index, self.num_tokens[req_index], further_ids)

    def begin_draft(self, req_index: int, start: int, token_ids: list[int]) -> None:
        """Replace the request's tokens from `start` on by the target's `token_ids`."""
        self.num_tokens[req_index] = self.draft_starts[req_index] = self._write(req_index, start, token_ids)

    def append_uncertain(self, req_index: int, token_id: int) -> None:
        """Append a token that is sampled from, but over which no recurrent state is saved."""
        self.num_tokens[req_index] = self._write(req_index, self.num_tokens[req_index], [token_id])

    def append_placeholders(self, req_indices: np.ndarray) -> np.ndarray:
        """Append a placeholder to each of `req_indices`, for its sampled token. Return their positions."""
        positions = self.num_tokens[req_indices]
        self.token_ids[req_indices, positions] = ~np.arange(len(req_indices))
        self.num_tokens[req_indices] += 1
        return positions

    def fill_placeholders(
        self, req_indices: np.ndarray, positions: np.ndarray, token_ids: np.ndarray
    ) -> None:
        stored = self.token_ids[req_indices, positions]  # a real token if another request has taken the row
        self.token_ids[req_indices, positions] = np.where(stored < 0, token_ids, stored)

    def output_ids(self, req_index: int, depth: int = 0) -> np.ndarray:
        """Return the request's output, followed by `depth` of its proposals."""
        return self.token_ids[
            req_index, self.num_prompt_tokens[req_index] : self.num_tokens[req_index] + depth
        ]

    def _write(self, req_index: int, start: int, token_ids: list[int]) -> int:
        self.token_ids[req_index, start : start + len(token_ids)] = token_ids
        return start + len(token_ids)

    def _pages_of(self, group: int, block_ids: list[int]) -> np.ndarray:
        assert self._pool is not None
        return self._pool.pages_of(group, block_ids)

    def _admit(self, admission: Admission) -> None:
        req_index = admission.req_index
        request = admission.request
        prompt = request.prompt
        sampling = request.sampling
        token_ids = prompt.token_ids + admission.output_ids
        self.prompts[req_index] = prompt
        self.token_ids[req_index, : len(token_ids)] = token_ids
        self.num_tokens[req_index] = len(token_ids)
        self.num_prompt_tokens[req_index] = len(prompt.token_ids)
        for group, block_ids in enumerate(admission.block_ids):
            self.block_tables[group].assign(req_index, self._pages_of(group, block_ids))
        self.last_cross_view[req_index] = prompt.cross.views[-1][1:] if prompt.cross else 0
        shifts = prompt.position_shifts
        self.last_position_shifts[req_index] = 0 if shifts is None else shifts[:, -1]
        self.adapters[req_index], self.embedding_sizes[req_index] = request.adapter, request.embedding_size
        if request.num_prompt_logprobs is not None and not admission.output_ids:
            self.num_prompt_logprobs[req_index] = request.num_prompt_logprobs
        if request.logits_processors:
            self.logits_processors[req_index] = request.logits_processors
        # Top-k, top-p and min-p always keep the likeliest token.
        if (
            replace(sampling, seed=0, top_k=0, top_p=1.0, min_p=0.0) == Sampling()
            and not request.logits_processors
        ):
            self.plain_greedy.add(req_index)
        else:
            self.plain_greedy.discard(req_index)
        options = (getattr(sampling, name) for name in SAMPLING_ROW.names or ())
        self.sampling[req_index] = tuple(-1 if option is None else option for option in options)
