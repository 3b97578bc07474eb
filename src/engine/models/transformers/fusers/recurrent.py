"""Runs a transformers model's recurrent layers as our ops, with their states in the KV pool.

transformers has no interface for them: each model's file has the same three functions. We wrap those.
"""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.models.transformers.compat import hook_functions
from despina.errors import LoadError


def _rows(batch: Tensor) -> Tensor:
    """Turn [1, tokens, ...] into the ops' [tokens, ...], with dense rows."""
    (rows,) = batch
    return rows if rows[0].is_contiguous() else rows.contiguous()


def _causal_conv1d(
    ops: Any,
    _: object,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    **options: Any,
) -> Tensor:
    if options.get("dilation", 1) != 1 or activation not in (None, "silu", "swish") or weight.shape[1] < 2:
        raise LoadError("it has a kind of convolution that we lack")
    x = _rows(hidden_states.mT.to(weight.dtype))
    return ops.convolve(x, weight.contiguous(), bias, bool(activation)).T[None].to(hidden_states.dtype)


def _gated_delta_rule(
    ops: Any, _: object, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel") or g.dim() != 3:
        raise LoadError("it has a kind of delta rule that we lack")
    log_decays, rates = (one[0].float().contiguous() for one in (g, beta))
    return ops.scan(*map(_rows, (query, key, value)), log_decays, rates, True)[None], None


def _mamba2(
    ops: Any, _: object, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    bias = options.get("dt_bias")
    skip = options.get("D")
    dt = dt[0].float() if bias is None else dt[0].float() + bias
    dt = (F.softplus(dt) if options.get("dt_softplus") else dt).clamp(*options.get("dt_limit", (0, math.inf)))
    dt = dt.contiguous()
    output = ops.scan(*map(_rows, (C, B, hidden_states)), dt * A, dt, False)[None].float()
    return output if skip is None else output.addcmul(hidden_states, skip[:, None])


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2,
}


def hook_recurrent_ops(model: nn.Module) -> None:
    hook_functions(model, _REPLACEMENTS)
