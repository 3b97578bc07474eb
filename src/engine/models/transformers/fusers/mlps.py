"""Runs a transformers model's gated MLPs as the CPU's one kernel, in place of three products and two ops."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, packed_product
from despina.engine.layers.transformer import MlpForm
from despina.engine.models.transformers.trace import replacing_forward
from despina.engine.ops import reference
from despina.engine.ops.interface import Activation, Ops
from despina.engine.ops.slow_paths import report_slow_path

_NAMES = ("gate_proj", "up_proj", "down_proj")


def _fused(
    ops: Any, layers: dict[str, Any], activation: Activation, own: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    gate, up, down = (packed_product(layers[name]) for name in _NAMES)
    output = ops.fused_mlp(x, gate, down, activation, True, up) if gate and up and down else None
    return own(x) if output is None else layers["down_proj"].join_ranks(output)


def _activation_of(module: Any) -> Activation | None:
    """Return the activation with which `module` is a plain gated MLP, if there is one."""
    drawn = torch.randn(4, 1, 4, 16, generator=torch.Generator().manual_seed(0))
    x, *results = drawn * torch.tensor([[1], [3], [30], [3000]])  # large ones show a clamp
    given = dict[str, list[Tensor]]()

    def stand_in(name: str, result: Tensor, rows: Tensor) -> Tensor:
        given.setdefault(name, []).append(rows.clone())
        return result.clone()

    with ExitStack() as stack:
        for name, result in zip(_NAMES, results, strict=True):
            stack.enter_context(replacing_forward(getattr(module, name), partial(stand_in, name, result)))
        try:
            output = module(x.clone())
            (to_gate,), (to_up,), (to_down,) = (given[name] for name in _NAMES)
            if not (to_gate.equal(x) and to_up.equal(x) and output.equal(results[2])):
                return None
        except Exception:  # it does more
            return None
    for name in get_args(Activation):
        expected = reference.activate(torch.cat(results[:2], dim=-1), name, gated=True)
        if to_down.shape == expected.shape and torch.allclose(to_down, expected, rtol=1e-5, atol=2e-5):
            return name
    return None


def _fuse(module: Any, ops: Ops) -> str | None:
    """Have `module` call our kernel. If it cannot, return the cause."""
    layers = module._modules  # LoRA replaces its entries later
    if not all(isinstance(layers.get(name), Linear) for name in _NAMES):
        return "its layers are not `gate_proj`, `up_proj` and `down_proj`"
    gate, up, down = (layers[name] for name in _NAMES)
    is_paired = type(gate).join_ranks is type(up).join_ranks is Linear.join_ranks
    if not (is_paired and type(down).own_inputs is Linear.own_inputs):
        return "the ranks exchange results between its layers"
    has_more = any(not name.startswith(_NAMES) for name in module.state_dict())
    if has_more or module.forward.__code__.co_argcount != 2:
        return "it has further weights or inputs"
    activation = _activation_of(module)
    if activation is None:
        return "its results are not a plain gated MLP's"
    module.__dict__["forward"] = partial(_fused, ops, layers, activation, module.forward)
    module.mlp_form = MlpForm(up="gate_proj", rest="up_proj", is_gated=True)
    return None


def _is_mlp(module: nn.Module) -> bool:
    own_layers = {name for name, layer in module.named_children() if isinstance(layer, Linear)}
    return own_layers.issuperset(_NAMES) or (bool(own_layers) and type(module).__name__.endswith("MLP"))


def fuse_mlps(modules: Collection[nn.Module], ops: Ops) -> None:
    """Fuse the MLPs among a decoder's `modules`, and report those that cannot be."""
    if not ops.fused_mlp:
        return
    mlps = [module for module in modules if _is_mlp(module)]
    for mlp in mlps:
        if cause := _fuse(mlp, ops):
            report_slow_path(f"`{type(mlp).__name__}` is not fused, so it runs as several ops", cause)
    has_experts = any("Experts" in type(module).__name__ for module in modules)
    if not (mlps or has_experts):
        cause = "no module of the model holds just one, as where they are written inline in its layers"
        report_slow_path("The MLPs are not fused, so they run as several ops", cause)
