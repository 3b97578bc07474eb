"""A step's sampled tokens, and how many proposals they confirm. Nothing here waits for the device."""

from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from despina.engine.ops.interface import Upload
from despina.engine.scheduler.output import NO_PROPOSAL

_Array = TypeVar("_Array", np.ndarray, Tensor)


class Outcome(NamedTuple):
    """What a step gave, on the device and by request index. Other requests' entries mean nothing."""

    token_ids: Tensor  # [requests, depths]: the request's new tokens, up to column `num_accepted`
    num_accepted: Tensor  # [requests]


def _count_accepted(sampled: _Array, proposed: _Array) -> _Array:
    """Count each request's accepted proposals. Both arrays are [requests, depths]."""
    is_right = sampled[:, :-1] == proposed
    has_next_token = sampled[:, 1:] >= 0
    is_accepted = (is_right & has_next_token).cumprod(1)
    return is_accepted.sum(1)


class Samples:
    """A token for each sampled row. A row's depth is the number of its request's proposals up to it."""

    def __init__(
        self,
        token_ids: Tensor,
        req_indices: np.ndarray,
        depths: np.ndarray,
        proposals: dict[int, list[int]],
        max_num_reqs: int,
    ) -> None:
        self.proposals = proposals
        self.token_ids = token_ids
        self.req_indices = req_indices
        # Each request once. The rows of depth 0 come first.
        num_requests = len(depths) - np.count_nonzero(depths)
        self.requests = req_indices[:num_requests]
        self._depths = depths
        self._max_num_reqs = max_num_reqs
        self._outcome: Outcome | None = None

    @cached_property
    def rows(self) -> np.ndarray:
        """The sampled rows, by request index and depth."""
        num_depths = self._depths.max() + 1
        rows = np.zeros((self._max_num_reqs, num_depths), np.int64)
        rows[self.req_indices, self._depths] = np.arange(len(self._depths))
        return rows

    def newest(self, upload: Upload) -> Tensor:
        """Return the last new token of each of `requests`."""
        if not self.proposals:
            return self.token_ids[: len(self.requests)]
        token_ids, num_accepted = self.outcome(upload)
        requests = upload(self.requests)
        return token_ids[requests, num_accepted[requests]]

    def outcome(self, upload: Upload) -> Outcome:
        """Accept each request's proposals, up to the first that is not what the model sampled in its place.

        A proposal is also rejected if the row after it could not be sampled.
        """
        if self._outcome is None:
            proposed = np.full_like(self.rows[:, 1:], NO_PROPOSAL)
            for req_index, token_ids in self.proposals.items():
                proposed[req_index, : len(token_ids)] = token_ids
            if self.token_ids.is_cpu:  # where NumPy's calls are several times as quick
                on_host = self.token_ids.numpy()[self.rows]
                num_accepted = _count_accepted(on_host, proposed)
                self._outcome = Outcome(upload(on_host), upload(num_accepted))
            else:
                sampled = self.token_ids[upload(self.rows)]
                self._outcome = Outcome(sampled, _count_accepted(sampled, upload(proposed)))
        return self._outcome
