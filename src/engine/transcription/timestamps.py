"""Whisper's rules for timestamp tokens, as a logits processor."""

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import Upload
from despina.engine.request import TimestampRules


def _allowed(rules: TimestampRules, output_ids: np.ndarray, vocab_size: int) -> tuple[int, int, int]:
    """Return the first allowed token below the timestamps, and the range of the allowed timestamps."""
    if not len(output_ids):
        return rules.first_id, rules.first_id, rules.first_id + rules.max_first_index + 1
    is_time = output_ids >= rules.first_id
    latest = int(output_ids.max())
    if not is_time[-1]:  # more text, or the end of a segment, which is later than its start
        return 0, latest + 1, vocab_size
    if len(output_ids) == 1 or is_time[-2]:  # a segment has started
        return 0, vocab_size, vocab_size
    return rules.end_id, latest, vocab_size  # one has ended: the next starts, or the output ends


def apply_timestamp_rules(
    logits: Tensor, requests: list[tuple[int, TimestampRules, np.ndarray]], upload: Upload
) -> None:
    """Mask `logits` in place. `requests` has each row, its rules and its output so far."""
    first_id, vocab_size = requests[0][1].first_id, logits.shape[1]  # the model's, and so every row's
    allowed = [_allowed(rules, output_ids, vocab_size) for _, rules, output_ids in requests]
    rows, (lowest, start, end) = (
        upload(np.array([row for row, *_ in requests])),
        upload(np.array(allowed)).T[..., None],
    )
    scores = logits[rows]
    token_ids = torch.arange(vocab_size, device=logits.device)
    text = scores[:, :first_id]
    times = scores[:, first_id:]
    time_ids = token_ids[first_id:]
    text.masked_fill_(token_ids[:first_id] < lowest, -torch.inf)
    text[:, -1].fill_(-torch.inf)  # <|notimestamps|>
    times.masked_fill_((time_ids < start) | (time_ids >= end), -torch.inf)
    # Timestamps split their probability among neighbours, so they compete with the best word as one.
    text.masked_fill_(times.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True), -torch.inf)
    logits[rows] = scores
