"""The tokens that the device knows before the host does.

In the request table, such a token is a placeholder: a negative number, `~index`, that points into them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

AHEAD_WIDTH = 128  # holds the tokens of a step with the most proposals, and as many drafts after them


class DeviceTokens:
    """One buffer of such tokens, in two parts. It stays in place, so graphs can read it."""

    def __init__(self, max_num_reqs: int, device: torch.device) -> None:
        size = max_num_reqs * (1 + AHEAD_WIDTH)
        self._all = torch.zeros(size, dtype=torch.int32, device=device)
        # The newest token of each request that the last step sampled, in the order of its rows.
        self._newest = self._all[:max_num_reqs]
        self._get_newest: Callable[[], Tensor] | None = None  # until its result has been copied there
        self._is_on_host = device.type == "cpu"
        # By request index: drafted tokens, and in a draft model also the target's that they follow.
        self.ahead = self._all[max_num_reqs:].view(max_num_reqs, AHEAD_WIDTH)

    def set_newest(self, get_newest: Callable[[], Tensor]) -> None:
        """Keep a step's newest tokens. A CPU rarely needs them, so it gets them only in `resolve`."""
        self._get_newest = get_newest
        if not self._is_on_host:
            self._copy_newest()

    def _copy_newest(self) -> None:
        if self._get_newest:
            newest = self._get_newest()
            self._newest[: len(newest)].copy_(newest)
            self._get_newest = None

    def placeholders_ahead(self, req_index: int, count: int) -> list[int]:
        """Return the placeholders for the first `count` tokens of `ahead[req_index]`."""
        first = len(self._newest) + req_index * AHEAD_WIDTH
        return [~index for index in range(first, first + count)]

    def resolve(self, token_ids: Tensor) -> Tensor:
        """Replace each placeholder in `token_ids` with its token, on the device."""
        self._copy_newest()
        indices = (~token_ids).clamp(min=0)
        stored = self._all.index_select(0, indices)
        return torch.where(token_ids < 0, stored, token_ids)
