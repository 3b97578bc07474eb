"""Sampling in plain PyTorch: temperature, min-p, top-k and top-p, then a Gumbel-max draw.

The Gumbel noise depends only on a request's seed and on how many tokens it has generated. So a sample is the
same in any batch and after a preemption, and no generator state is kept.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import Upload

GROUP_SIZE = 256  # tokens; see `draw`
TopKTopP = Callable[[Tensor, Tensor, Tensor], None]


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned


def _mix(x: Tensor, counter: Tensor) -> Tensor:
    """Return output number `counter` of SplitMix64 seeded with `x`. The constants are written as int64."""
    x = x + (counter + 1) * -0x61C8864680B583EB
    x = (x ^ _shifted(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shifted(x, 27)) * -0x6B2FB644ECCEEE15
    return x ^ _shifted(x, 31)


def _gumbel(seeds: Tensor, steps: Tensor, count: int) -> Tensor:
    bits = _mix(_mix(seeds, steps)[:, None], torch.arange(count, device=seeds.device))
    uniform = (_shifted(bits, 12).double() + 0.5) * 2.0**-52  # strictly between 0 and 1
    return uniform.log().neg().log().neg().float()


def draw(logits: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    """Sample one token from the softmax of each row of `logits`.

    Gumbel-max picks a group of tokens by its total mass, then a token within it. That is exact, and needs
    a few hundred random numbers a row where the plain method needs one for each token of the vocabulary.
    """
    num_rows, vocab_size = logits.shape
    groups = F.pad(logits, (0, -vocab_size % GROUP_SIZE), value=-torch.inf).view(num_rows, -1, GROUP_SIZE)
    noise = _gumbel(seeds, steps, GROUP_SIZE + groups.shape[1])
    group = (groups.logsumexp(dim=-1) + noise[:, GROUP_SIZE:]).argmax(dim=-1)
    members = groups.take_along_dim(group[:, None, None], dim=1)[:, 0]
    member = (members + noise[:, :GROUP_SIZE]).argmax(dim=-1)
    return (group * GROUP_SIZE + member).clamp(max=vocab_size - 1)  # NaN logits must not leave the vocabulary


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Apply top-k, then top-p, in place: the rest become -inf. Ties with the last token kept stay.

    `logits` is contiguous float32 [rows, vocabulary], and each row's largest is 0. `top_k` is int32.
    """
    best = logits.sort(dim=-1, descending=True).values
    within_k = best >= best.gather(1, top_k.long()[:, None] - 1)
    probabilities = best.masked_fill(~within_k, -torch.inf).softmax(dim=-1)
    within_p = (probabilities.cumsum(dim=-1) - probabilities < top_p[:, None]) | (top_p[:, None] >= 1)
    num_kept = (within_k & within_p).sum(dim=-1, keepdim=True).clamp(min=1)
    logits.masked_fill_(logits < best.gather(1, num_kept - 1), -torch.inf)


def process_logits(
    logits: Tensor, options: np.ndarray, upload: Upload, mask_tail: TopKTopP = top_k_top_p
) -> Tensor:
    """Apply each row's temperature, min-p, top-k and top-p to float32 `logits`."""

    def column(name: str) -> Tensor:
        return upload(options[name].copy())

    logits = (logits - logits.amax(dim=-1, keepdim=True)) / column("temperature")[:, None]
    if options["min_p"].any():
        logits.masked_fill_(logits < column("min_p").log()[:, None], -torch.inf)
    if ((options["top_k"] < logits.shape[1]) | (options["top_p"] < 1)).any():
        mask_tail(logits, column("top_k"), column("top_p"))
    return logits


def sample(logits: Tensor, options: np.ndarray, upload: Upload, mask_tail: TopKTopP = top_k_top_p) -> Tensor:
    logits = logits.float()
    # On a CPU, NumPy's argmax is ten times as fast.
    token_ids = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(dim=-1)
    if len(sampled := options["temperature"].nonzero()[0]):
        rows = upload(sampled)
        processed = process_logits(logits[rows], options[sampled], upload, mask_tail)
        token_ids[rows] = draw(processed, upload(options["seed"][sampled]), upload(options["step"][sampled]))
    return token_ids
