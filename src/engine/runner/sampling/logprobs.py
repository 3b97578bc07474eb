"""Ranks tokens by their logprobs on the device, and lists them on the host."""

import numpy as np
import torch
from torch import Tensor

from despina.engine.request import RankedToken


def _likeliest_ids(logprobs: Tensor, num_asked: np.ndarray) -> Tensor:
    """Return each row's `num_asked` likeliest tokens. Any further columns mean nothing."""
    most = int(num_asked.max())
    counts = set(num_asked.tolist())
    if len(counts) == 1 or not logprobs.is_cpu:
        return logprobs.topk(most, dim=-1).indices
    # The order of tokens that tie depends on how many are taken, so a neighbour must not decide that.
    token_ids = torch.zeros(len(logprobs), most, dtype=torch.int64)
    for count in counts:
        rows = torch.from_numpy(num_asked == count)
        token_ids[rows, :count] = logprobs[rows].topk(count, dim=-1).indices
    return token_ids


def rank(logprobs: Tensor, token_ids: Tensor, num_asked: np.ndarray) -> list[Tensor]:
    """Rank each row's chosen token and its likeliest ones. Return the three tensors for `ranked_tokens`."""
    likeliest_ids = _likeliest_ids(logprobs, num_asked)
    ranked_ids = torch.cat([token_ids[:, None], likeliest_ids], dim=1)
    ranked_logprobs = logprobs.gather(1, ranked_ids)
    is_likelier = logprobs > ranked_logprobs[:, :1]
    chosen_ranks = is_likelier.sum(dim=-1) + 1
    return [ranked_ids, ranked_logprobs, chosen_ranks]


def ranked_tokens(
    num_asked: np.ndarray, token_ids: np.ndarray, logprobs: np.ndarray, chosen_ranks: np.ndarray
) -> list[list[RankedToken]]:
    """List each row's chosen token, then its `num_asked` likeliest. The chosen one is listed only once."""
    arrays = (num_asked, token_ids, logprobs, chosen_ranks)
    columns = [array.tolist() for array in arrays]
    rows = []
    for count, ids, values, chosen_rank in zip(*columns, strict=True):
        chosen_id = ids[0]
        tokens = [RankedToken(chosen_id, values[0], chosen_rank)]
        for place in range(1, count + 1):
            if ids[place] != chosen_id:
                tokens.append(RankedToken(ids[place], values[place], place))
        rows.append(tokens)
    return rows
