"""Whisper's rules for timestamp tokens, which the sampler applies.

The engine process imports this module when it unpickles a request, so it must import none of the frontend's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import Upload


class _Allowed(NamedTuple):
    """The tokens that may come next in one output."""

    first_text_id: int  # the first allowed token below the timestamps
    time_start: int
    time_end: int  # exclusive


class TimestampRules(NamedTuple):
    """A `LogitsRule` that makes the output a series of segments: a timestamp, text and a later timestamp."""

    end_id: int  # the end token. Text tokens come before it
    first_id: int  # the timestamp of 0 s. The later ones follow, up to the vocabulary's end
    max_first_index: int  # the latest timestamp that the output may start with, counted from `first_id`

    def apply(self, logits: Tensor, outputs: dict[int, np.ndarray], upload: Upload) -> None:
        vocab_size = logits.shape[1]
        rows = upload(np.array(list(outputs)))
        allowed = np.array([self._allowed(output_ids, vocab_size) for output_ids in outputs.values()])
        first_text_id, time_start, time_end = upload(allowed).T[..., None]

        token_ids = torch.arange(vocab_size, device=logits.device)
        text_ids = token_ids[: self.first_id]
        time_ids = token_ids[self.first_id :]
        scores = logits[rows]
        text_scores = scores[:, : self.first_id]
        time_scores = scores[:, self.first_id :]
        text_scores.masked_fill_(text_ids < first_text_id, -torch.inf)
        text_scores[:, -1].fill_(-torch.inf)  # <|notimestamps|>
        time_scores.masked_fill_((time_ids < time_start) | (time_ids >= time_end), -torch.inf)

        # Timestamps split their probability among neighbours, so they compete with the best word as one.
        any_time = time_scores.logsumexp(1, keepdim=True)
        best_word = text_scores.amax(1, keepdim=True)
        text_scores.masked_fill_(any_time > best_word, -torch.inf)
        logits[rows] = scores

    def _allowed(self, output_ids: np.ndarray, vocab_size: int) -> _Allowed:
        first_id = self.first_id
        if not len(output_ids):  # it starts with an early timestamp
            return _Allowed(first_id, first_id, first_id + self.max_first_index + 1)
        is_time = output_ids >= first_id
        latest = int(output_ids.max())
        if not is_time[-1]:  # more text follows, or the segment's end, which is later than its start
            return _Allowed(0, latest + 1, vocab_size)
        if len(output_ids) == 1 or is_time[-2]:  # a segment has just started, so text follows
            return _Allowed(0, vocab_size, vocab_size)
        return _Allowed(self.end_id, latest, vocab_size)  # one has ended: the next starts, or the output ends
