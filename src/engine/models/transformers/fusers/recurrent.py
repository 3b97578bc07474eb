"""Runs a transformers model's recurrent layers as our ops, with their states in the KV pool.

transformers has no interface for them, but each model's file has the same three functions. The functions
here stand in for those. Each is first given the step or the trace that is running, and the model's own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.models.transformers.compat import CONVOLUTION, DELTA_RULE, MAMBA2, hook_function
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops.interface import StateShape
from despina.engine.ops.slow_paths import note_fast_path
from despina.errors import LoadError


def hook_recurrent_ops(model: nn.Module) -> None:
    """Have `model`'s recurrent layers call our ops."""
    hook_function(model, CONVOLUTION, _causal_conv1d)
    hook_function(model, DELTA_RULE, _gated_delta_rule)
    hook_function(model, MAMBA2, _mamba2)


def report_recurrent_ops(states: Sequence[StateShape]) -> Fusions:
    """Report the ops whose `states` a trace has seen. None is left unfused, since the trace refuses that."""
    if states:
        note_fast_path("fused recurrent layers")
    return Fusions("recurrent ops", len(states), len(states))


def _rows(batch: Tensor) -> Tensor:
    """Turn [1, tokens, ...] into the ops' [tokens, ...], with dense rows."""
    (rows,) = batch
    return rows if rows[0].is_contiguous() else rows.contiguous()


def _causal_conv1d(
    run: Any,
    theirs: object,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    **options: Any,
) -> Tensor:
    """Convolve `hidden_states` [1, channels, tokens]."""
    is_dilated = options.get("dilation", 1) != 1
    num_taps = weight.shape[1]
    if is_dilated or num_taps < 2 or activation not in (None, "silu", "swish"):
        raise LoadError("it has a kind of convolution that we lack")
    x = _rows(hidden_states.mT.to(weight.dtype))
    silu = activation is not None
    output = run.convolve(x, weight.contiguous(), bias, silu)
    return output.T[None].to(hidden_states.dtype)


def _gated_delta_rule(
    run: Any,
    theirs: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel") or g.dim() != 3:
        raise LoadError("it has a kind of delta rule that we lack")
    log_decays = g[0].float().contiguous()
    rates = beta[0].float().contiguous()
    queries = _rows(query)
    keys = _rows(key)
    values = _rows(value)
    output = run.scan(queries, keys, values, log_decays, rates, is_delta=True)
    return output[None], None


def _mamba2(run: Any, theirs: object, *tensors: Tensor, **options: Any) -> Tensor:
    """Run Mamba 2's scan, whose paper calls the last four `tensors` dt, A, B and C."""
    hidden_states, time_steps, decay_rates, key, query = tensors
    time_steps = time_steps[0].float()
    if options.get("dt_bias") is not None:
        time_steps = time_steps + options["dt_bias"]
    if options.get("dt_softplus"):
        time_steps = F.softplus(time_steps)
    lowest, highest = options.get("dt_limit", (0, math.inf))
    time_steps = time_steps.clamp(lowest, highest).contiguous()
    log_decays = time_steps * decay_rates
    queries = _rows(query)
    keys = _rows(key)
    values = _rows(hidden_states)
    output = run.scan(queries, keys, values, log_decays, time_steps, is_delta=False)
    output = output[None].float()
    skip_weights = options.get("D")
    if skip_weights is None:
        return output
    return output.addcmul(hidden_states, skip_weights[:, None])
