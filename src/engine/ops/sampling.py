"""Sampling in plain PyTorch: temperature, min-p, top-k and top-p, then a Gumbel-max draw.

The Gumbel noise depends only on a request's seed and on how many tokens it has generated. So a sample is the
same in any batch and after a preemption, and no generator state is kept.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops.interface import Upload

GROUP_SIZE = 256  # tokens; see `draw`


def _unsigned_shift(x: Tensor, bits: int) -> Tensor:
    """Shift int64 `x` to the right as if it had no sign."""
    mask = (1 << (64 - bits)) - 1
    return (x >> bits) & mask


def _mix(x: Tensor, counter: Tensor) -> Tensor:
    """Return output number `counter` of SplitMix64 seeded with `x`. The constants are written as int64."""
    x = x + (counter + 1) * -0x61C8864680B583EB
    x = (x ^ _unsigned_shift(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _unsigned_shift(x, 27)) * -0x6B2FB644ECCEEE15
    return x ^ _unsigned_shift(x, 31)


def _gumbel(seeds: Tensor, steps: Tensor, count: int) -> Tensor:
    """Draw `count` values of Gumbel noise for each row."""
    states = _mix(seeds, steps)
    counters = torch.arange(count, device=seeds.device)
    bits = _mix(states[:, None], counters)
    mantissas = _unsigned_shift(bits, 12).double()
    uniform = (mantissas + 0.5) * 2.0**-52  # strictly between 0 and 1
    exponential = -uniform.log()
    gumbel = -exponential.log()
    return gumbel.float()


def draw(logits: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    """Sample one token from the softmax of each row of `logits`.

    Gumbel-max picks a group of tokens by its total mass, then a token within it. That is exact, and needs
    a few hundred random numbers a row where the plain method needs one for each token of the vocabulary.
    """
    num_rows, vocab_size = logits.shape
    padding = -vocab_size % GROUP_SIZE
    padded = F.pad(logits, (0, padding), value=-torch.inf)
    groups = padded.view(num_rows, -1, GROUP_SIZE)
    num_groups = groups.shape[1]
    noise = _gumbel(seeds, steps, GROUP_SIZE + num_groups)
    member_noise = noise[:, :GROUP_SIZE]
    group_noise = noise[:, GROUP_SIZE:]

    log_masses = groups.logsumexp(dim=-1)
    group = (log_masses + group_noise).argmax(dim=-1)
    chosen = groups.take_along_dim(group[:, None, None], dim=1)
    members = chosen[:, 0]
    member = (members + member_noise).argmax(dim=-1)
    token_ids = group * GROUP_SIZE + member
    return token_ids.clamp(max=vocab_size - 1)  # NaN logits must not leave the vocabulary


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Apply top-k, then top-p, in place: the rest become -inf. Ties with the last token kept stay.

    `logits` is contiguous float32 [rows, vocabulary], and each row's largest is 0. `top_k` is int32.
    """
    best = logits.sort(dim=-1, descending=True).values
    last_places = top_k.long() - 1
    kth_best = best.gather(1, last_places[:, None])
    within_k = best >= kth_best

    k_best = best.masked_fill(~within_k, -torch.inf)
    probabilities = k_best.softmax(dim=-1)
    mass_before = probabilities.cumsum(dim=-1) - probabilities
    top_p = top_p[:, None]
    within_p = (mass_before < top_p) | (top_p >= 1)

    is_kept = within_k & within_p
    num_kept = is_kept.sum(dim=-1, keepdim=True)
    num_kept = num_kept.clamp(min=1)
    last_kept = best.gather(1, num_kept - 1)
    logits.masked_fill_(logits < last_kept, -torch.inf)


def process_logits(logits: Tensor, options: np.ndarray, upload: Upload) -> Tensor:
    """Apply each row's temperature, min-p, top-k and top-p to float32 `logits`."""

    def column(name: str) -> Tensor:
        return upload(options[name].copy())

    largest = logits.amax(dim=-1, keepdim=True)
    temperatures = column("temperature")
    logits = (logits - largest) / temperatures[:, None]
    if options["min_p"].any():
        floors = column("min_p").log()
        logits.masked_fill_(logits < floors[:, None], -torch.inf)
    has_top_k = options["top_k"] < logits.shape[1]
    has_top_p = options["top_p"] < 1
    if (has_top_k | has_top_p).any():
        top_k_top_p(logits, column("top_k"), column("top_p"))
    return logits


def sample(logits: Tensor, options: np.ndarray, upload: Upload) -> Tensor:
    """Take each row's likeliest token, and then draw anew for the rows that have a temperature."""
    logits = logits.float()
    if logits.is_cpu:
        likeliest = logits.numpy().argmax(-1)  # NumPy's argmax is ten times as fast there
        token_ids = torch.from_numpy(likeliest)
    else:
        token_ids = logits.argmax(dim=-1)

    (sampled,) = options["temperature"].nonzero()
    if len(sampled):
        rows = upload(sampled)
        processed = process_logits(logits[rows], options[sampled], upload)
        seeds = upload(options["seed"][sampled])
        steps = upload(options["step"][sampled])
        token_ids[rows] = draw(processed, seeds, steps)
    return token_ids
