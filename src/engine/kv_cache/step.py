"""What the runner tells the kinds of cache about a step, so that each can make its own arrays.

A step has one chunk of tokens for each of its sequences, and one row for each token.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Takes a start and an end position. Returns the step's rows for those of them that are in one chunk.
RowsOf = Callable[[int, int], slice]


class StepRows(NamedTuple):
    """A step's chunks and rows, and what is known of their requests."""

    # For each sequence.
    req_indices: np.ndarray
    chunk_lengths: np.ndarray
    chunk_ends: np.ndarray
    # For each row.
    row_requests: np.ndarray
    positions: np.ndarray
    # By request index: the RequestTable's arrays of the same names.
    num_tokens: np.ndarray
    draft_starts: np.ndarray
    last_cross_view: np.ndarray


class StepBounds(NamedTuple):
    """A step's sizes, as known on the host. A CUDA graph is fixed to one set of these."""

    num_decodes: int
    max_queries: int
    max_keys: int
    max_cross_keys: int = 0
    long_chunks: tuple[range, ...] = ()  # the positions of each


class MovedRows(NamedTuple):
    """Rows that move on by one position for each proposal that the step in flight accepts."""

    rows: np.ndarray  # their numbers in the step
    req_indices: np.ndarray  # [rows]
    positions: np.ndarray  # [outcomes, rows]; the last outcome accepts the most


class UncertainRows(NamedTuple):
    """Rows that keep their positions. The step in flight decides how many of their tokens are certain.

    They are whole chunks.
    """

    positions: np.ndarray  # [rows], as are the next three
    req_indices: np.ndarray
    chunk_ends: np.ndarray
    table_starts: np.ndarray
    certain_ends: np.ndarray  # [rows] or [outcomes, rows]; the tokens from there on may be rejected
