"""Runs a transformers model's routers of DeepSeek's form as a product and our op, in place of 20 ops each."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.models.transformers.compat import replace_forward
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops import reference
from despina.engine.ops.interface import Ops, Router
from despina.engine.ops.slow_paths import note_fast_path

_BIAS = "e_score_correction_bias"
_SETTINGS = ("top_k", "num_experts", "num_group", "topk_group", "routed_scaling_factor")
_PROBE_ROWS = 256
_PROBE_WIDTH = 32


def _routers(model: Any) -> list[Any]:
    """List the language model's modules that have a DeepSeek router's settings, and no further weights."""
    routers = []
    for module in model.get_decoder().modules():
        has_settings = all(hasattr(module, name) for name in _SETTINGS)
        if has_settings and set(module.state_dict()) - {_BIAS} == {"weight"}:
            routers.append(module)
    return routers


def fusable_router(model: Any) -> Router | None:
    """Return how all of `model`'s routers choose, if a probe shows that our op computes the same."""
    forms = {_form_of(module) for module in _routers(model)}
    return forms.pop() if len(forms) == 1 else None


def fuse_routers(model: Any, router: Router | None, ops: Ops) -> list[Fusions]:
    """Have `model`'s routers call our op, if they are all like `router`. Count them, if it has any."""
    modules = _routers(model)
    if not modules:
        return []
    if router is None:
        return [Fusions("routers", 0, len(modules))]
    for module in modules:
        bias = getattr(module, _BIAS, None)
        if bias is not None:
            bias = bias.detach().float()
        replace_forward(module, partial(_fused, ops, module.weight.detach().float(), bias, router))
    note_fast_path("fused routers")
    return [Fusions("routers", len(modules), len(modules))]


def _fused(
    ops: Ops, weight: Tensor, bias: Tensor | None, router: Router, hidden_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    logits = F.linear(hidden_states.flatten(0, -2).float(), weight)
    ids, scores = ops.route(logits, bias, router)
    return logits, scores, ids


def _candidates(module: Any) -> list[Router]:
    """List the routers with `module`'s sizes. Those without groups come first, as they are faster."""
    groupings = [(1, 1)]
    if module.num_group and module.topk_group and module.num_experts >= 2 * module.num_group:
        groupings.append((module.num_group, module.topk_group))
    candidates = []
    for num_groups, top_groups in groupings:
        for is_sigmoid in (True, False):
            for renormalises in (True, False):
                router = Router(
                    num_experts=module.num_experts,
                    top_k=module.top_k,
                    renormalises=renormalises,
                    is_sigmoid=is_sigmoid,
                    num_groups=num_groups,
                    top_groups=top_groups,
                    scale=float(module.routed_scaling_factor),
                )
                candidates.append(router)
    return candidates


def _by_expert(ids: Tensor, scores: Tensor, num_experts: int) -> Tensor:
    return scores.new_zeros(len(ids), num_experts).scatter(1, ids.long(), scores)


def _form_of(module: Any) -> Router | None:
    """Run a copy of `module` with random weights on random rows, and find the router that gives the same."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, _PROBE_ROWS, _PROBE_WIDTH, generator=generator)
    weight = torch.randn(module.num_experts, _PROBE_WIDTH, generator=generator) / _PROBE_WIDTH**0.5
    probe = copy.copy(module)
    vars(probe).update(weight=nn.Parameter(weight, requires_grad=False), hidden_dim=_PROBE_WIDTH)
    bias = None
    if hasattr(module, _BIAS):
        bias = torch.randn(module.num_experts, generator=generator) / 4
        vars(probe)[_BIAS] = bias
    try:
        logits, scores, ids = probe.forward(x)
        expected = _by_expert(ids, scores, module.num_experts)
        for router in _candidates(module):
            our_ids, our_scores = reference.route(F.linear(x[0], weight), bias, router)
            actual = _by_expert(our_ids, our_scores, module.num_experts)
            if logits.shape == expected.shape and torch.allclose(actual, expected, atol=1e-6):
                return router
    except Exception:  # it takes or returns something else
        return None
    return None
