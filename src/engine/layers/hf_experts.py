"""Runs a transformers model's experts as our fused op, through its ExpertsInterface. Its routers stay."""

import math
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from despina.engine.layers.experts import ALIGNMENT, FusedExperts
from despina.engine.layers.spec import Shard
from despina.engine.ops.interface import Activation, Gate
from despina.engine.ops.reference import apply_gate

_FUSED = "despina"
_LLAMA4 = "Llama4TextExperts"  # it is outside the interface, and runs every expert on every token


class ExpertsForm(NamedTuple):
    gate: Gate
    is_interleaved: bool  # the gate's columns alternate with the others


def _fused_forward(module: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    return module.fused(x.contiguous(), ids.int().contiguous(), scores.float().contiguous())


ExpertsInterface.register(_FUSED, _fused_forward)


def _llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 scales an expert's input by its score, and not its output."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k).indices
    scaled = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1)
    routed = _fused_forward(block.experts, scaled, ids.view(-1, 1), torch.ones_like(ids.view(-1, 1)))
    return block.shared_expert(x) + routed.view(len(x), block.top_k, -1).sum(dim=1), logits


def _up_name(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def _form_of(module: Any) -> ExpertsForm | None:
    """Find the gate whose results are `module`'s, if it has nothing but that and two projections."""
    is_gated, has_bias = _up_name(module) == "gate_up_proj", getattr(module, "has_bias", False)
    names = {name + end for name in (_up_name(module), "down_proj") for end in ("", "_bias")[: 1 + has_bias]}
    if set(module.state_dict()) != names or getattr(module, "has_post_expert_norm", False):
        return None
    if any(size % ALIGNMENT for size in module.down_proj.shape[1:]):
        return None
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [3], [30], [300]])
    if hasattr(module, "_apply_gate") and is_gated:
        expected = module._apply_gate(x.clone())
    else:
        expected = module.act_fn(x[:, :16]) * x[:, 16:] if is_gated else module.act_fn(x)
    limits = [float(value) for name, value in vars(module).items() if "limit" in name and value]
    for interleaves, limit, offset, name in product(
        (False, True), [math.inf, *limits], (0.0, 1.0), get_args(Activation)
    ):
        gate = Gate(name, is_gated, limit, offset, has_bias)
        halves = x.view(4, 16, 2).mT.flatten(1) if interleaves else x
        if torch.allclose(apply_gate(halves, gate), expected, rtol=1e-5, atol=2e-5):
            return ExpertsForm(gate, interleaves)
    return None


def fusable_experts(model: Any) -> dict[str, ExpertsForm]:
    """Return the language model's experts by path; none, unless our op can run them all."""
    forms, in_decoder = dict[str, Any](), set(model.get_decoder().modules())
    for path, module in model.named_modules():
        if module in in_decoder and (hasattr(module, "_apply_gate") or type(module).__name__ == _LLAMA4):
            forms[path] = None
            with suppress(Exception):  # a gate that needs more than its input
                forms[path] = _form_of(module)
    return forms if all(forms.values()) else {}


def _take(module: nn.Module, name: str) -> Any:
    """Remove a weight, which may be kept on the host as a plain attribute, and return it."""
    return module._parameters.pop(name, module.__dict__.pop(name, None))


def fuse_experts(model: nn.Module, forms: dict[str, ExpertsForm], shard: Shard) -> list[FusedExperts]:
    """Move this rank's share of each module's weights into a FusedExperts, and have the module call it."""
    fused = []
    for path, (gate, is_interleaved) in forms.items():
        module: Any = model.get_submodule(path)
        up, down = (_take(module, name) for name in (_up_name(module), "down_proj"))
        up_bias, down_bias = (_take(module, f"{name}_bias") for name in (_up_name(module), "down_proj"))
        if getattr(module, "is_transposed", True):
            up, down = up.mT, down.mT
        up, up_bias = (_halves(one, 1 + gate.gated, is_interleaved) for one in (up, up_bias))
        with torch.device("meta"):
            module.fused = FusedExperts(len(down), down.shape[1], down.shape[2], gate, shard)
        module.fused.up.adopt(up, up_bias)
        module.fused.down.adopt(*(_halves(one, 1, False) for one in (down, down_bias)))
        if type(module).__name__ == _LLAMA4:
            block = model.get_submodule(path.rpartition(".")[0])
            block.__dict__["forward"] = partial(_llama4_forward, block)
        else:
            module.config._experts_implementation = _FUSED
        fused.append(module.fused)
    return fused


def _halves(stack: Tensor | None, count: int, is_interleaved: bool) -> Any:
    """View [experts, rows, ...] as [experts, `count` matrices, rows of each, ...]."""
    if stack is None:
        return None
    return (
        stack.unflatten(1, (-1, count)).transpose(1, 2) if is_interleaved else stack.unflatten(1, (count, -1))
    )
