"""Runs Qwen4's n-gram embeddings on a step, whose earlier tokens are in the KV pool.

A token looks up hashes of itself and the tokens just before it. In a step those may belong to an earlier
chunk. So they are kept as the state of a convolution, in which each channel only delays its input.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.models.transformers.compat import (
    NGRAM_EMBEDDING,
    current_run,
    replace_forward,
    replace_ngram_convolution,
)


def ngram_tables(model: Any) -> list[nn.Module]:
    """List the tables of `model`'s n-gram embeddings. One may be larger than a GPU's memory."""
    return [module.ngram_embedding for module in model.modules() if hasattr(module, "ngram_embedding")]


def hook_ngrams(model: nn.Module) -> None:
    """Have `model`'s n-gram embeddings take a token's predecessors from the step that is running."""
    for module in model.modules():
        if hasattr(module, "ngram_embedding"):
            NGRAM_EMBEDDING.find(module)
            replace_forward(module, partial(_embed, module))
        elif hasattr(module, "ple_embedding"):
            replace_ngram_convolution(module, partial(_convolve, module.conv1d))


def _convolve(convolution: Any, run: Any, hidden_states: Tensor) -> Tensor:
    """Run the dilated `convolution` after the embeddings, as a plain one with zeros between its taps."""
    weight = convolution.weight[:, 0]
    num_zeros = convolution.dilation[0] - 1
    after_zeros = F.pad(weight[..., None], (num_zeros, 0))
    taps = after_zeros.flatten(1)[:, num_zeros:].contiguous()
    return run.convolve(hidden_states[0].contiguous(), taps, convolution.bias, silu=True)[None]


def _embed(module: Any, input_ids: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Return the joined embeddings of the n-grams that end at each of `input_ids` [1, tokens]."""
    run = current_run.get()
    if run is None:
        return type(module).forward(module, input_ids, *arguments, **options)
    (token_ids,) = input_ids
    end_id = module.eos_token_id
    earlier_ids = _earlier_tokens(run, token_ids, module.ngram_size, end_id)

    # An n-gram's hash extends that of the next shorter one.
    multipliers = module.layer_multipliers
    products = earlier_ids * multipliers[1:]
    hashes = [token_ids * multipliers[0]]
    for product in products.unbind(dim=1):
        hashes.append(hashes[-1] ^ product)
    by_length = torch.stack(hashes[1:], dim=1)

    # Each length has several heads, and each head has its own part of the table.
    head_sizes = module.ngram_heads_vocab_sizes.view(-1, module.heads_per_ngram)
    within_heads = by_length[..., None] % head_sizes
    rows = within_heads.flatten(1) + module.ngram_heads_offsets
    return module.ngram_embedding(rows[None]).flatten(-2)


def _earlier_tokens(run: Any, token_ids: Tensor, ngram_size: int, end_id: int) -> Tensor:
    """Return [tokens, ngram_size - 1]: the tokens before each, with the nearest first.

    Whatever lies before an end token, or before the start of the sequence, counts as the end token.
    """
    # A new state has zeros, so zero must stand for the end token. float32 holds any token's id exactly.
    from_end = (token_ids - end_id).float()
    channels = from_end[:, None].repeat(1, ngram_size - 1)
    delays = torch.eye(ngram_size, device=token_ids.device).flip(1)[1:]
    delayed = run.convolve(channels, delays, bias=None, silu=False).long()
    is_same_text = (delayed != 0).cumprod(dim=1)
    return delayed * is_same_text + end_id
