"""Runs a transformers model's RMSNorms as our one kernel, in place of half a dozen ops each."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from despina.engine.models.transformers.compat import replace_forward
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path

_SINGLE_OPS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)  # each is one of torch's kernels already


def fuse_norms(modules: Iterable[nn.Module], ops: Ops, dtype: torch.dtype) -> Fusions:
    """Fuse the norms among `modules`, and report those that cannot be."""
    num_found = 0
    num_fused = 0
    for module in modules:
        name = type(module).__name__
        if "Norm" not in name:
            continue
        num_found += 1
        cause = _fuse(module, ops, dtype)
        if cause is None:
            num_fused += 1
            note_fast_path("fused norms")
        elif not isinstance(module, _SINGLE_OPS):
            report_slow_path(f"`{name}` is not fused, so it runs as several ops", cause)
    return Fusions("norms", num_fused, num_found)


def _fuse(norm: nn.Module, ops: Ops, dtype: torch.dtype) -> str | None:
    """Have `norm` call our kernel. If it cannot, return the cause."""
    weights = list(norm.parameters())
    has_one_vector = len(weights) == 1 and weights[0].dim() == 1
    if not has_one_vector or not type(norm).__name__.endswith("RMSNorm"):
        return "it is not a plain RMSNorm with one vector of weights"
    (weight,) = weights
    if weight.dtype != dtype:
        return f"its weights are in {weight.dtype}, and the model is in {dtype}"
    group_size = getattr(norm, "group_size", None) or len(weight)
    style = _style_of(norm, weight, group_size)
    if style is None:
        return "it takes further inputs, or its results are not our kernel's"
    replace_forward(norm, _forward(ops, weight, style, group_size))
    return None


def _forward(ops: Ops, weight: Tensor, style: NormStyle, group_size: int) -> Callable[[Tensor], Tensor]:
    """Return a norm that divides each `group_size` numbers of a row by their own root mean square."""
    if group_size == len(weight):
        return partial(_fused, ops, weight, style)
    unweighted = partial(_fused, ops, weight.new_ones(group_size), NormStyle(style.eps))
    return partial(_fused_by_group, unweighted, weight, style.weight_offset, group_size)


def _style_of(norm: nn.Module, weight: Tensor, group_size: int) -> NormStyle | None:
    """Return the style whose results on random rows are `norm`'s, if there is one."""
    eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    takes_one_input = norm.forward.__code__.co_argcount == 2  # beside `self`
    if not isinstance(eps, float) or not takes_one_input or len(weight) % group_size:
        return None
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 2, len(weight), generator=generator) + 0.5
    x *= torch.linspace(0.5, 2, len(weight))  # so that a norm of a row's parts differs from one of the whole
    x[0, 1] *= eps**0.5  # a row so small that it shows where `eps` is added
    x = x.to(weight)
    expected = norm(x).float()
    tolerance = max(1e-5, 2 * torch.finfo(x.dtype).eps)
    for style in (NormStyle(eps), NormStyle(eps, weight_offset=1.0)):
        actual = _forward(REFERENCE_OPS, weight, style, group_size)(x)
        error = (actual - expected).norm()
        if error <= tolerance * expected.norm():
            return style
    return None


def _fused(ops: Ops, weight: Tensor, style: NormStyle, x: Tensor) -> Tensor:
    rows = x.to(weight.dtype).reshape(-1, len(weight))
    rows = rows.contiguous()
    normed, _ = ops.norm(rows, None, weight, None, style)
    return normed.view(x.shape).to(x.dtype)


def _fused_by_group(
    unweighted: Callable[[Tensor], Tensor], weight: Tensor, weight_offset: float, group_size: int, x: Tensor
) -> Tensor:
    """Our kernel gives all its rows the same weights, so those of the groups are applied after it."""
    groups = x.unflatten(-1, (-1, group_size))
    normed = unweighted(groups).flatten(-2)
    if weight_offset:
        return torch.addcmul(normed, normed, weight)
    return normed * weight
