"""The runner's copy of a KV group's block tables, as one array that a whole batch can index."""

import numpy as np


class BlockTables:
    """One block table for each request index.

    The tables hold pages, which is what the kernels read. A page has `page_size` tokens, and each of the
    scheduler's blocks is one or more pages; see `KVPool.pages_of`.
    """

    def __init__(self, max_num_reqs: int, width: int, page_size: int, block_tokens: int) -> None:
        """Make empty tables with room for `width` pages each. They grow if a request needs more."""
        self.page_size = page_size
        self.block_tokens = block_tokens
        self.ids = np.zeros((max_num_reqs, width), np.int32)
        self._lengths = np.zeros(max_num_reqs, np.int32)

    def assign(self, req_index: int, page_ids: np.ndarray, start: int = 0) -> None:
        end = start + len(page_ids)
        num_missing = end - self.ids.shape[1]
        if num_missing > 0:
            self.ids = np.pad(self.ids, [(0, 0), (0, num_missing)])
        self.ids[req_index, start:end] = page_ids
        self._lengths[req_index] = end

    def append(self, req_index: int, page_ids: np.ndarray) -> None:
        length = int(self._lengths[req_index])
        self.assign(req_index, page_ids, start=length)

    def slots(self, req_indices: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        """Return the slots that hold these requests' keys at `positions`."""
        size = self.page_size
        page_ids = self.ids[req_indices, positions // size]
        return page_ids * size + positions % size

    def joined(self, req_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the block tables of `req_indices`, concatenated, and where each starts."""
        lengths = self._lengths[req_indices]
        width = lengths.max()
        is_used = np.arange(width) < lengths[:, None]
        page_ids = self.ids[req_indices, :width][is_used]
        starts = lengths.cumsum() - lengths
        return page_ids, starts

    def joined_parts(
        self, req_indices: np.ndarray, firsts: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Join only the pages from `firsts` to `ends`. The starts are those of the whole tables."""
        lengths = ends - firsts
        starts = lengths.cumsum() - lengths - firsts
        columns = np.arange(lengths.sum()) - starts.repeat(lengths)
        return self.ids[req_indices.repeat(lengths), columns], starts
