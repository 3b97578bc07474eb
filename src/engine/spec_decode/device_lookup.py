"""Looks n-grams up on the device, where the tokens of the step in flight are known.

The host's search can only predict those tokens, so it finds a new match a step late, and keeps to an old one
for a step too long.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import NO_PROPOSAL
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Drafter, Drafts
from despina.engine.spec_decode.step_cost import StepCost

_MAX_SEARCHED = 8192  # of a request's latest tokens; the host's search also has the earlier ones
_NO_TOKEN = -1


def continuations(texts: Tensor, ends: Tensor, min_size: int, max_size: int, count: int) -> Tensor:
    """Return the `count` tokens that followed the earlier place most like each text's end.

    `texts` is [requests, tokens], and each stops at its entry of `ends`. Its last `max_size` tokens are
    compared. The longest match wins, then the place where most of those tokens agree, and then the latest.
    A text with no match of `min_size` tokens gets NO_PROPOSAL.
    """
    device = texts.device
    length = texts.shape[1]
    ends = ends[:, None]

    # Compare each text's tail with each of its windows.
    tail_positions = ends - max_size + torch.arange(max_size, device=device)
    tails = texts.gather(1, tail_positions)
    windows = texts.unfold(1, max_size, 1)
    is_alike = windows == tails[:, None]  # [requests, places, max_size]
    places = torch.arange(max_size, length + 1, device=device)  # where each window ends
    is_in_match = is_alike.flip(2).cumprod(dim=2, dtype=torch.uint8)
    sizes = is_in_match.sum(dim=2)

    # One score orders the places by all three criteria.
    likeness = sizes * max_size + is_alike.sum(dim=2)
    is_match = (sizes >= min_size) & (places < ends)
    scores = (likeness * length + places) * is_match
    starts = scores.argmax(dim=1, keepdim=True) + max_size

    # A match near the end is a pattern that repeats.
    offsets = torch.arange(count, device=device) % (ends - starts)
    following = texts.gather(1, starts + offsets)
    has_match = is_match.any(dim=1, keepdim=True)
    return torch.where(has_match, following, NO_PROPOSAL)


class DeviceLookup(Drafter):
    """Drafts ahead by n-grams. With no step in flight, the host's `NgramProposer` knows as much."""

    def __init__(self, table: RequestTable, device: torch.device, min_size: int, max_size: int) -> None:
        """Match n-grams of these sizes. `table` is the target's, which is only read."""
        self.cost = StepCost({1: 0}, 1)  # next to nothing beside a step
        self._min_size = min_size
        self._max_size = max_size
        self._table = table
        self._transfer = Transfer(device)

    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        return is_ahead

    @torch.inference_mode()
    def draft_ahead(self, wanted: Mapping[Sequence, int], in_flight: Samples) -> Drafts:
        # The target has waited for the step that checked the drafts before last, so their buffer is free.
        self._transfer.next_step()
        upload = self._transfer.upload

        # Each text is the tokens that the host knows, and then those that the step in flight gives.
        known = upload(self._known_tokens(list(wanted)))
        indices = [sequence.req_index for sequence in wanted]
        req_indices = upload(np.array(indices))
        sampled, num_accepted = in_flight.outcome(upload)
        newest = sampled[req_indices].to(known.dtype)
        texts = torch.cat([known, newest], dim=1)
        ends = known.shape[1] + 1 + num_accepted[req_indices]

        count = max(wanted.values())
        token_ids = known.new_zeros(len(sampled), count)
        token_ids[req_indices] = continuations(texts, ends, self._min_size, self._max_size, count)
        return Drafts(token_ids, dict(wanted))

    def _known_tokens(self, sequences: list[Sequence]) -> np.ndarray:
        """Return the latest tokens of each sequence, padded on the left by one window or more."""
        longest = max(len(sequence.token_ids) for sequence in sequences)
        num_searched = min(_MAX_SEARCHED, longest)
        width = self._max_size + num_searched
        known = np.full((len(sequences), width), _NO_TOKEN, np.int32)
        for row, sequence in zip(known, sequences, strict=True):
            # The table has the same tokens as the sequence, but needs no conversion from a list.
            length = len(sequence.token_ids)
            token_ids = self._table.token_ids[sequence.req_index, :length]
            latest = token_ids[-num_searched:]
            row[-len(latest) :] = latest
        return known
