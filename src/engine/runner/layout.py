"""Builds the decoder's inputs from a step's chunks, as host arrays that are uploaded in one transfer."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from despina.engine.kv_cache.pool import KVPool
from despina.engine.layers.transformer import GroupInputs, StepInputs
from despina.engine.ops.interface import AttentionBatch, AttentionPlan, KeyRanges, StateBatch
from despina.engine.request import CrossView, Prompt
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.limits import KVGroup
from despina.engine.scheduler.output import Chunk

_ALIGNMENT = 4  # of each array, in int32: Triton compiles a kernel anew for an unaligned pointer
_ADVANCE = np.array([0, 1, 1, -1])  # a decode's PromptChunk, to the next step's


class PromptChunk(NamedTuple):
    """A chunk that holds prompt tokens. Position p is row `p + row_offset` of the step."""

    req_index: int
    start: int
    end: int
    row_offset: int

    def rows(self, start: int, end: int) -> slice:
        """Return the step's rows for the positions from `start` to `end` that are in this chunk."""
        start, end = (min(max(position, self.start), self.end) for position in (start, end))
        return slice(start + self.row_offset, end + self.row_offset)


class GroupArrays(NamedTuple):
    """For recurrent states, these are a StateBatch's `targets`, `sources`, `rows_left` and `lengths`."""

    slots: np.ndarray  # [tokens], as are the next two
    key_starts: np.ndarray
    key_ends: np.ndarray
    table_starts: np.ndarray  # [seqs]


@dataclass
class StepArrays:
    token_ids: np.ndarray  # [tokens], as are the next three
    positions: np.ndarray
    runs_cross_mlp: np.ndarray
    adapters: np.ndarray
    position_shifts: np.ndarray  # [tokens, 3], flat
    query_starts: np.ndarray  # [seqs + 1]
    groups: list[GroupArrays]
    block_ids: np.ndarray

    @property
    def flat(self) -> list[np.ndarray]:
        """All the arrays. `block_ids` is last, so that the others' offsets depend only on the rows."""
        *common, groups, block_ids = vars(self).values()
        return [*common, *chain.from_iterable(groups), block_ids]

    @classmethod
    def of_padding(cls, size: int, scratch_slots: Sequence[int]) -> "StepArrays":
        """Make a step of `size` padding rows, which see no key and write to each group's scratch slot."""
        token_ids, positions, runs_cross_mlp, adapters = np.zeros((4, size), np.int32)
        groups = [GroupArrays(np.full(size, slot), *np.zeros((3, size), np.int32)) for slot in scratch_slots]
        shifts = np.zeros(3 * size, np.int32)
        block_ids = np.zeros(size, np.int32)
        return cls(
            token_ids, positions, runs_cross_mlp, adapters, shifts, np.arange(size + 1), groups, block_ids
        )

    def padded(self, size: int, scratch_slots: Sequence[int]) -> "StepArrays":
        """Return this step, padded to `size` rows."""
        if size == len(self.token_ids) == len(self.query_starts) - 1:
            return self
        padded = StepArrays.of_padding(size, scratch_slots)
        padded.block_ids = self.block_ids
        for target, array in zip(padded.flat[:-1], self.flat, strict=False):
            target[: len(array)] = array
        return padded

    def key_ranges(self, group: int) -> KeyRanges:
        return KeyRanges(self.query_starts, *self.groups[group][1:])

    def packed(self) -> tuple[np.ndarray, list[int]]:
        """Return `flat` as one array, and where each part starts."""
        arrays = self.flat
        offsets = [0, *accumulate(-(-len(array) // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
        packed = np.zeros(offsets[-1], np.int32)
        for array, offset in zip(arrays, offsets, strict=False):
            packed[offset : offset + len(array)] = array
        return packed, offsets

    def send(self, transfer: Transfer, into: Tensor | None = None) -> list[Tensor]:
        """Upload `flat` in one buffer, and return views of it. `block_ids` runs to the buffer's end."""
        (packed, offsets), arrays = self.packed(), self.flat
        buffer = transfer.upload(packed, into)
        views = [
            buffer[offset : offset + len(array)] for array, offset in zip(arrays[:-1], offsets, strict=False)
        ]
        return [*views, buffer[offsets[-2] :]]

    @staticmethod
    def buffer_size(num_rows: int, num_groups: int, max_block_ids: int) -> int:
        """Return the number of int32s that `send` needs for any step of `num_rows`."""
        arrays = StepArrays.of_padding(num_rows, [0] * num_groups).flat
        return sum(len(array) + _ALIGNMENT for array in arrays) + max_block_ids


class StepBounds(NamedTuple):
    """A step's sizes, as known on the host. A CUDA graph is fixed to one set of these."""

    num_decodes: int
    max_queries: int
    max_keys: int
    max_cross_keys: int


def active_groups(groups: Sequence[KVGroup], bounds: StepBounds) -> list[int]:
    """List the KV groups whose attention a step runs."""
    attending = ((index, group) for index, group in enumerate(groups) if not group.state_blocks)
    return [index for index, group in attending if bounds.max_cross_keys or not group.is_cross]


def step_inputs(
    tensors: list[Tensor], pool: KVPool, bounds: StepBounds, plans: dict[int, AttentionPlan]
) -> StepInputs:
    """Build the decoder's inputs from the `tensors` that `StepArrays.send` returned."""
    token_ids, positions, runs_cross_mlp, adapters, shifts, query_starts, *by_group, block_ids = tensors
    inputs = StepInputs({}, token_ids, positions, shifts.view(-1, 3).T, runs_cross_mlp, adapters)
    if pool.states:  # their group is the last
        targets, sources, rows_left, lengths = by_group[-4:]
        arrays = (query_starts, lengths, sources, targets, rows_left, block_ids)
        inputs.states = pool.states
        inputs.state_batch = StateBatch(*arrays, bounds.max_queries)
    for index in active_groups(groups := pool.layout.groups, bounds):
        slots, starts, ends, tables = by_group[4 * index : 4 * index + 4]
        max_keys = bounds.max_cross_keys if groups[index].is_cross else bounds.max_keys
        sizes = bounds.num_decodes, bounds.max_queries, max_keys
        batch = AttentionBatch(query_starts, starts, ends, block_ids, tables, *sizes, plans.get(index))
        inputs.groups[index] = GroupInputs(slots, batch)
    return inputs


def causal_ranges(group: KVGroup, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the end of the keys that the tokens at `positions` see in `group`."""
    key_ends = positions + 1
    if group.window:
        return (key_ends - group.window).clip(min=0), key_ends
    if group.chunk:
        return positions - positions % group.chunk, key_ends
    return np.zeros_like(positions), key_ends


class StateRows(NamedTuple):
    """Where some rows of a step stand among their requests' recurrent states. Each array is [rows]."""

    group: KVGroup
    positions: np.ndarray
    chunk_ends: np.ndarray
    table_starts: np.ndarray

    def only(self, rows: np.ndarray) -> "StateRows":
        return StateRows(self.group, self.positions[rows], self.chunk_ends[rows], self.table_starts[rows])

    def state_names(self, positions: np.ndarray) -> np.ndarray:
        """Name the states that hold `positions`, as a StateBatch does."""
        return self.table_starts + 1 + positions // self.group.block_tokens * self.group.width

    def segments(self, certain_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a StateBatch's `targets` and `rows_left`, in the shape of `certain_ends`.

        The tokens from a row's certain end on may be rejected, so no state is saved over them.
        """
        positions = self.positions
        interval = self.group.block_tokens
        is_saved = positions < certain_ends
        interval_ends = positions - positions % interval + interval
        segment_ends = np.where(is_saved, np.minimum(certain_ends, interval_ends), self.chunk_ends)
        return self.state_names(positions) * is_saved, segment_ends - 1 - positions


class StepLayout:
    """One step's rows: first the sequences with a single token, then the longer chunks."""

    def __init__(
        self, chunks: list[Chunk], table: RequestTable, groups: Sequence[KVGroup], block_size: int
    ) -> None:
        self._groups = groups
        self._block_size = block_size
        self._version = table.version
        req_indices, starts, ends = np.fromiter(chain.from_iterable(chunks), np.int32).reshape(-1, 3).T
        order = np.argsort(ends - starts > 1, kind="stable")
        req_indices = req_indices[order]
        starts = starts[order]
        ends = ends[order]
        counts = ends - starts
        query_starts = np.concatenate([[0], counts.cumsum()])
        row_offsets = query_starts[:-1] - starts
        positions = np.arange(query_starts[-1]) - row_offsets.repeat(counts)
        self.state_rows: StateRows | None = None
        self.row_requests = row_requests = req_indices.repeat(counts)
        cross_starts, cross_ends, runs_cross_mlp = table.last_cross_view[row_requests].T
        zeros = np.zeros_like(positions)
        by_group = []
        block_ids = list[np.ndarray]()
        for group, tables in zip(groups, table.block_tables, strict=True):
            page_ids, table_starts = tables.joined(req_indices)
            table_starts += sum(map(len, block_ids))
            block_ids.append(page_ids)
            if group.is_cross:
                by_group.append(GroupArrays(zeros, cross_starts, cross_ends, table_starts))
                continue
            if group.state_blocks:
                self.state_rows = StateRows(
                    group, positions, ends.repeat(counts), table_starts.repeat(counts)
                )
                certain_ends = np.minimum(np.minimum(table.num_tokens, table.draft_starts)[req_indices], ends)
                targets, rows_left = self.state_rows.segments(certain_ends.repeat(counts))
                sources = self.state_rows.state_names(positions - 1) * (positions > 0)
                by_group.append(GroupArrays(targets, sources, rows_left, counts))
                continue
            key_starts, key_ends = causal_ranges(group, positions)
            slots = tables.slots(row_requests, positions, block_size)
            by_group.append(GroupArrays(slots, key_starts, key_ends, table_starts))

        self.arrays = StepArrays(
            token_ids=table.token_ids[row_requests, positions],
            positions=positions,
            runs_cross_mlp=runs_cross_mlp,
            adapters=table.adapters[row_requests],
            position_shifts=table.last_position_shifts[row_requests].ravel(),
            query_starts=query_starts,
            groups=by_group,
            block_ids=np.concatenate(block_ids),
        )
        # A request's last token has a depth of 0. Its proposals follow from 1, and are sampled last.
        depths = positions + 1 - table.num_tokens[row_requests]
        self.sampled_rows = np.concatenate([np.flatnonzero(depths == 0), np.flatnonzero(depths > 0)])
        self.sampled_requests, self.depths = row_requests[self.sampled_rows], depths[self.sampled_rows]
        in_prompt = starts < table.num_prompt_tokens[req_indices]
        self.chunks = np.stack([req_indices, starts, ends, row_offsets], axis=1)
        self.prompt_chunks = [PromptChunk(*row) for row in self.chunks[in_prompt].tolist()]
        for chunk in self.prompt_chunks:
            prompt = table.prompts[chunk.req_index]
            self._apply_bidirectional_spans(chunk, prompt)
            self._apply_cross_views(chunk, prompt.cross.views if prompt.cross else [])
            if prompt.position_shifts is not None:
                shifts = prompt.position_shifts[:, :-1].T[chunk.start : chunk.end]
                self.arrays.position_shifts.reshape(-1, 3)[chunk.rows(0, len(prompt.token_ids))] = shifts
        self.bounds = StepBounds(
            int((counts == 1).sum()), int(counts.max()), int(ends.max()), int(cross_ends.max())
        )

    def sample_only(self, is_kept: np.ndarray) -> None:
        """Drop the sampled rows for which `is_kept` is false."""
        self.sampled_rows = self.sampled_rows[is_kept]
        self.sampled_requests = self.sampled_requests[is_kept]
        self.depths = self.depths[is_kept]

    def advanced(self, chunks: list[Chunk], table: RequestTable) -> "StepLayout | None":
        """Derive the layout of `chunks` cheaply, if they only move this step's decodes on by a token."""
        is_steady = table.version == self._version and not (self.prompt_chunks or table.proposals)
        keeps_all_keys = not any(group.reach or group.state_blocks for group in self._groups)
        if not (is_steady and keeps_all_keys) or self.bounds.max_queries > 1:
            return None
        if chunks != [(req_index, end, end + 1) for req_index, _, end, _ in self.chunks.tolist()]:
            return None
        requests = self.sampled_requests
        positions = self.arrays.positions + 1
        key_ends = positions + 1
        if self.depths.any() or table.num_tokens[requests].tolist() != key_ends.tolist():
            return None
        groups = [
            own
            if group.is_cross
            else own._replace(slots=tables.slots(requests, positions, self._block_size), key_ends=key_ends)
            for group, own, tables in zip(self._groups, self.arrays.groups, table.block_tables, strict=True)
        ]
        layout = copy(self)
        token_ids = table.token_ids[requests, positions]
        layout.arrays = replace(self.arrays, token_ids=token_ids, positions=positions, groups=groups)
        layout.chunks = self.chunks + _ADVANCE
        layout.bounds = self.bounds._replace(max_keys=self.bounds.max_keys + 1)
        return layout

    def _apply_bidirectional_spans(self, chunk: PromptChunk, prompt: Prompt) -> None:
        """Let each token in one of the `prompt`'s bidirectional spans see the whole span."""
        for group, arrays in zip(self._groups, self.arrays.groups, strict=True):
            is_exempt = (
                group.is_cross or group.state_blocks or (prompt.spans_need_window and not group.window)
            )
            for start, end in () if is_exempt else prompt.bidirectional_spans:
                arrays.key_ends[rows := chunk.rows(start, end)] = end
                if not prompt.spans_need_window:
                    arrays.key_starts[rows] = arrays.key_starts[rows].clip(max=start)

    def _apply_cross_views(self, chunk: PromptChunk, views: list[CrossView]) -> None:
        for group, arrays in zip(self._groups, self.arrays.groups, strict=True):
            for view, following in pairwise(views if group.is_cross else ()):
                rows = chunk.rows(view.position, following.position)
                arrays.key_starts[rows], arrays.key_ends[rows], self.arrays.runs_cross_mlp[rows] = view[1:]
