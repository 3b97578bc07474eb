"""Ranks tokens by their logprobs on the device, and lists them on the host."""

import numpy as np
import torch
from torch import Tensor

from despina.engine.request import RankedToken


def rank(logprobs: Tensor, token_ids: Tensor, num_likeliest: int) -> list[Tensor]:
    """Rank each row's chosen token and its likeliest ones. Return the three tensors for `ranked_tokens`."""
    likeliest_ids = logprobs.topk(num_likeliest, dim=-1).indices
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
