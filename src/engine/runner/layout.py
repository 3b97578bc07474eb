"""Lays a step's chunks out as rows, and builds the decoder's inputs for them on the host."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.kinds.base import GroupArrays
from despina.engine.kv_cache.step import StepBounds, StepRows
from despina.engine.ops.interface import MAX_SHORT_CHUNK
from despina.engine.request import Prompt
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.step_arrays import StepArrays
from despina.engine.scheduler.output import Chunk

_ADVANCE = np.array([0, 1, 1, -1])  # added to a decode's PromptChunk, it gives the next step's
_LENGTH_LIMITS = np.array([1, MAX_SHORT_CHUNK])  # of a decode and of a short chunk
_NO_PAGES = np.zeros(0, np.int32)


class PromptChunk(NamedTuple):
    """A chunk that holds prompt tokens. Position p is row `p + row_offset` of the step."""

    req_index: int
    start: int
    end: int
    row_offset: int

    def rows(self, start: int, end: int) -> slice:
        """Return the step's rows for the positions from `start` to `end` that are in this chunk."""
        start = min(max(start, self.start), self.end)
        end = min(max(end, self.start), self.end)
        return slice(start + self.row_offset, end + self.row_offset)


def _row_order(lengths: np.ndarray) -> np.ndarray:
    """Return the indices that sort chunks of these `lengths` into decodes, short chunks and long ones."""
    return np.argsort(_LENGTH_LIMITS.searchsorted(lengths), kind="stable")


def in_layout_order(chunks: list[Chunk]) -> list[Chunk]:
    """Return `chunks` in the order in which a step has their rows."""
    lengths = np.array([end - start for _, start, end in chunks])
    return [chunks[index] for index in _row_order(lengths)]


class StepLayout:
    """One step's rows: first the sequences with a single token, then the short chunks, then the long."""

    def __init__(self, chunks: list[Chunk], table: RequestTable, groups: Sequence[KVGroup]) -> None:
        self.groups = groups
        self._version = table.version
        self._can_advance = all(group.kind.can_advance for group in groups)

        # Order the chunks.
        numbers = np.fromiter(chain.from_iterable(chunks), np.int32)
        req_indices, starts, ends = numbers.reshape(-1, 3).T
        order = _row_order(ends - starts)
        req_indices = req_indices[order]
        starts = starts[order]
        ends = ends[order]

        # Give each token a row.
        lengths = ends - starts
        query_starts = np.concatenate([[0], lengths.cumsum()])
        row_offsets = query_starts[:-1] - starts
        positions = np.arange(query_starts[-1]) - row_offsets.repeat(lengths)
        row_requests = req_indices.repeat(lengths)
        self.row_requests = row_requests
        # Each row of this is a PromptChunk's four numbers, decodes included.
        self.chunks = np.stack([req_indices, starts, ends, row_offsets], axis=1)

        # Make the arrays.
        rows = StepRows(
            req_indices=req_indices,
            chunk_lengths=lengths,
            chunk_ends=ends,
            row_requests=row_requests,
            positions=positions,
            num_tokens=table.num_tokens,
            draft_starts=table.draft_starts,
            last_cross_view=table.last_cross_view,
        )
        self.table_starts: list[np.ndarray] = []  # by group: where each sequence's table is in `block_ids`
        group_arrays, block_ids = self._lay_out_groups(rows, table)
        self.arrays = StepArrays(
            token_ids=table.token_ids[row_requests, positions],
            positions=positions,
            adapters=table.adapters[row_requests],
            position_shifts=table.last_position_shifts[row_requests].ravel(),
            query_starts=query_starts,
            groups=group_arrays,
            block_ids=block_ids,
        )

        # Those arrays are right for output tokens. A prompt may have rules of its own.
        in_prompt = starts < table.num_prompt_tokens[req_indices]
        self.prompt_chunks = [PromptChunk(*row) for row in self.chunks[in_prompt].tolist()]
        for chunk in self.prompt_chunks:
            self._apply_prompt(chunk, table.prompts[chunk.req_index])

        # Choose the rows to sample. A request's last token has a depth of 0, and its proposals follow from 1.
        depths = positions + 1 - table.num_tokens[row_requests]
        last_rows = np.flatnonzero(depths == 0)
        proposal_rows = np.flatnonzero(depths > 0)
        self.sampled_rows = np.concatenate([last_rows, proposal_rows])
        self.sampled_requests = row_requests[self.sampled_rows]
        self.depths = depths[self.sampled_rows]

        is_long = lengths > MAX_SHORT_CHUNK
        self.bounds = StepBounds(
            num_decodes=int(np.count_nonzero(lengths == 1)),
            max_queries=int(lengths.max()),
            max_keys=int(ends.max()),
            long_chunks=tuple(map(range, starts[is_long], ends[is_long])),
        )
        for group, arrays in zip(groups, group_arrays, strict=True):
            self.bounds = group.kind.fit_bounds(arrays, self.bounds)

    def _lay_out_groups(self, rows: StepRows, table: RequestTable) -> tuple[list[GroupArrays], np.ndarray]:
        """Return each KV group's arrays, and the block tables of all groups, concatenated."""
        group_arrays = []
        pages = [_NO_PAGES]
        num_pages = 0
        for group, tables in zip(self.groups, table.block_tables, strict=True):
            page_ids, table_starts = group.kind.step_tables(rows, tables)
            table_starts += num_pages
            pages.append(page_ids)
            num_pages += len(page_ids)
            self.table_starts.append(table_starts)
            group_arrays.append(group.kind.lay_out(rows, tables, table_starts))
        return group_arrays, np.concatenate(pages)

    def _apply_prompt(self, chunk: PromptChunk, prompt: Prompt) -> None:
        for group, arrays in zip(self.groups, self.arrays.groups, strict=True):
            group.kind.apply_prompt(arrays, prompt, chunk.rows)
        if prompt.position_shifts is not None:
            by_position = prompt.position_shifts[:, :-1].T
            by_row = self.arrays.position_shifts.reshape(-1, 3)
            rows = chunk.rows(0, len(prompt.token_ids))
            by_row[rows] = by_position[chunk.start : chunk.end]

    def sample_only(self, is_kept: np.ndarray) -> None:
        """Drop the sampled rows for which `is_kept` is false."""
        self.sampled_rows = self.sampled_rows[is_kept]
        self.sampled_requests = self.sampled_requests[is_kept]
        self.depths = self.depths[is_kept]

    def advance(self, chunks: list[Chunk], table: RequestTable) -> bool:
        """Become the layout of `chunks` if they only move this step's decodes on by a token, and say whether.

        That is much cheaper than a new layout. It replaces the arrays that change, and writes to none.
        """
        if not self._can_advance or table.version != self._version:
            return False
        if self.prompt_chunks or table.proposals or self.bounds.max_queries > 1:
            return False
        following = [(req_index, end, end + 1) for req_index, _, end, _ in self.chunks.tolist()]
        if chunks != following or np.count_nonzero(self.depths):
            return False
        requests = self.sampled_requests
        positions = self.arrays.positions + 1
        ends = positions + 1
        if table.num_tokens[requests].tolist() != ends.tolist():  # a chunk is not its request's last token
            return False

        group_arrays = []
        for group, arrays, tables in zip(self.groups, self.arrays.groups, table.block_tables, strict=True):
            group_arrays.append(group.kind.advanced(arrays, requests, positions, tables))
        token_ids = table.token_ids[requests, positions]
        self.arrays.token_ids = token_ids
        self.arrays.positions = positions
        self.arrays.groups = group_arrays
        self.chunks = self.chunks + _ADVANCE
        self.bounds = self.bounds._replace(max_keys=self.bounds.max_keys + 1)
        return True
