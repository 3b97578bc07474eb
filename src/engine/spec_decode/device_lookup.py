"""Looks n-grams up on the device, where the tokens of the step in flight are known.

The host's index can only predict those tokens, so it finds a new match a step late, and keeps to an old one
for a step too long.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.samples import Samples
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Drafter, Drafts
from despina.engine.spec_decode.step_cost import StepCost

_MAX_SEARCHED = 8192  # of a request's latest tokens; the host's index also has the earlier ones
_MAX_SIZE = 32  # of an n-gram, so that a score fits 64 bits
_NO_TOKEN = -1


def continuations(texts: Tensor, ends: Tensor, size: int, count: int) -> Tensor:
    """Return the `count` tokens that followed the earlier place most like each text's end.

    `texts` is [requests, tokens], and each stops at its entry of `ends`. Its last `size` tokens are compared.
    The longest match wins, then the one that agrees best before its first difference, and then the latest.
    """
    device, ends = texts.device, ends[:, None]
    offsets = torch.arange(size, device=device)
    tails = texts.gather(1, ends - size + offsets)
    is_alike = texts.unfold(1, size, 1) == tails[:, None]
    likeness = (is_alike * 2**offsets).sum(dim=2)  # a token outweighs all those before it
    places = torch.arange(size, texts.shape[1] + 1, device=device)  # where each window ends
    scores = (likeness * texts.shape[1] + places) * (places < ends)
    starts = scores.argmax(dim=1, keepdim=True) + size
    # A match near the end is a pattern that repeats.
    return texts.gather(1, starts + torch.arange(count, device=device) % (ends - starts))


class DeviceLookup(Drafter):
    can_draft_ahead = True

    def __init__(self, table: RequestTable, device: torch.device, max_size: int) -> None:
        """`table` is the target's, and `max_size` is that of the longest n-gram."""
        self.cost = StepCost({1: 0}, 1)  # next to nothing beside a step
        self._size = min(max_size, _MAX_SIZE)
        self._table = table
        self._transfer = Transfer(device)

    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        return is_ahead

    @torch.inference_mode()
    def draft_ahead(self, wanted: Mapping[Sequence, int], in_flight: Samples) -> Drafts:
        # The target has waited for the step that checked the drafts before last, so their buffer is free.
        self._transfer.next_step()
        upload = self._transfer.upload
        known = upload(self._known_tokens(list(wanted)))
        req_indices = upload(np.array([sequence.req_index for sequence in wanted]))
        sampled, num_accepted = in_flight.outcome(upload)
        texts = torch.cat([known, sampled[req_indices].to(known.dtype)], dim=1)
        ends = known.shape[1] + 1 + num_accepted[req_indices]
        count = max(wanted.values())
        token_ids = known.new_zeros(len(sampled), count)
        token_ids[req_indices] = continuations(texts, ends, self._size, count).clamp(min=0)
        return Drafts(token_ids, dict(wanted))

    def _known_tokens(self, sequences: list[Sequence]) -> np.ndarray:
        """Return the latest tokens of each sequence, padded on the left by one window or more."""
        longest = min(_MAX_SEARCHED, max(len(sequence.token_ids) for sequence in sequences))
        known = np.full((len(sequences), self._size + longest), _NO_TOKEN, np.int32)
        for row, sequence in zip(known, sequences, strict=True):
            latest = self._table.token_ids[sequence.req_index, : len(sequence.token_ids)][-longest:]
            row[-len(latest) :] = latest
        return known
