"""Runs a transformers model's RMSNorms as our one kernel, in place of half a dozen ops each."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from despina.engine.ops import reference
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path

_SINGLE_OPS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)  # each is one of torch's kernels already


def _fused(ops: Ops, weight: Tensor, style: NormStyle, x: Tensor) -> Tensor:
    rows = x.to(weight.dtype).reshape(-1, len(weight)).contiguous()
    return ops.norm(rows, None, weight, None, style)[0].view(x.shape).to(x.dtype)


def _style_of(module: nn.Module, weight: Tensor) -> NormStyle | None:
    """Return the style whose results are `module`'s, if there is one."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not isinstance(eps, float) or module.forward.__code__.co_argcount != 2:
        return None
    x = torch.randn(1, 2, len(weight), generator=torch.Generator().manual_seed(0)) + 0.5
    x[0, 1] *= eps**0.5  # so that it shows where `eps` is added
    expected = module(x := x.to(weight)).float()
    for style in (NormStyle(eps), NormStyle(eps, weight_offset=1.0)):
        actual = reference.norm(x, None, weight, None, style)[0]
        if (actual - expected).norm() <= max(1e-5, 2 * torch.finfo(x.dtype).eps) * expected.norm():
            return style
    return None


def _fuse(module: nn.Module, ops: Ops, dtype: torch.dtype) -> str | None:
    """Have `module` call our kernel. If it cannot, return the cause."""
    weights = list(module.parameters())
    if not type(module).__name__.endswith("RMSNorm") or len(weights) != 1 or weights[0].dim() != 1:
        return "it is not a plain RMSNorm with one vector of weights"
    if weights[0].dtype != dtype:
        return f"its weights are in {weights[0].dtype}, and the model is in {dtype}"
    style = _style_of(module, weights[0])
    if style is None:
        return "it takes further inputs, or its results are not our kernel's"
    module.__dict__["forward"] = partial(_fused, ops, weights[0], style)
    return None


def fuse_norms(modules: Iterable[nn.Module], ops: Ops, dtype: torch.dtype) -> None:
    for module in modules:
        name = type(module).__name__
        if "Norm" not in name:
            continue
        cause = _fuse(module, ops, dtype)
        if cause is None:
            note_fast_path("fused norms")
        elif not isinstance(module, _SINGLE_OPS):
            report_slow_path(f"`{name}` is not fused, so it runs as several ops", cause)
