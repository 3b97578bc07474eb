"""Random draws that depend only on a request's seed and on how many tokens it has made.

So a sample is the same in any batch and after a preemption, and no generator state is kept.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP = 256


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)  # as if unsigned


def _mix(x: Tensor, counter: Tensor) -> Tensor:
    """Output number `counter` of the SplitMix64 generator seeded with `x`. Its constants, as int64."""
    x = x + (counter + 1) * -0x61C8864680B583EB
    x = (x ^ _shifted(x, 30)) * -0x40A7B892E31B1A47
    x = (x ^ _shifted(x, 27)) * -0x6B2FB644ECCEEE15
    return x ^ _shifted(x, 31)


def _gumbel(seeds: Tensor, steps: Tensor, count: int) -> Tensor:
    bits = _mix(_mix(seeds, steps)[:, None], torch.arange(count, device=seeds.device))
    uniform = (_shifted(bits, 12).double() + 0.5) * 2.0**-52  # strictly between 0 and 1
    return uniform.log().neg().log().neg().float()


def draw(logits: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    """One token from the softmax of each row.

    Gumbel-max picks a group of tokens by its total mass, then a token within it. That is exact, and needs
    a few hundred random numbers a row where the plain method needs one for each token of the vocabulary.
    """
    num_rows, vocab_size = logits.shape
    groups = F.pad(logits, (0, -vocab_size % _GROUP), value=-torch.inf).view(num_rows, -1, _GROUP)
    noise = _gumbel(seeds, steps, _GROUP + groups.shape[1])
    group = (groups.logsumexp(dim=-1) + noise[:, _GROUP:]).argmax(dim=-1)
    members = groups.take_along_dim(group[:, None, None], dim=1)[:, 0]
    member = (members + noise[:, :_GROUP]).argmax(dim=-1)
    return (group * _GROUP + member).clamp(max=vocab_size - 1)  # NaN logits must not leave the vocabulary
