"""Runs a transformers model's gated MLPs as the CPU's one kernel, in place of three products and two ops."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, packed_product
from despina.engine.layers.transformer import MlpForm
from despina.engine.models.transformers.compat import replace_forward, replacing_forward
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops import reference
from despina.engine.ops.interface import Activation, Ops
from despina.engine.ops.slow_paths import report_slow_path

_NAMES = ("gate_proj", "up_proj", "down_proj")
_ROW_SCALES = [[1], [3], [30], [3000]]  # of a probe's rows; the large ones show a clamp


def fuse_mlps(modules: Collection[nn.Module], ops: Ops) -> Fusions:
    """Fuse the MLPs among a decoder's `modules`, and report those that cannot be."""
    mlps = [module for module in modules if _is_mlp(module)]
    if not ops.fused_mlp:  # only a CPU has that kernel
        return Fusions("MLPs", 0, len(mlps))
    num_fused = 0
    for mlp in mlps:
        cause = _fuse(mlp, ops)
        if cause is None:
            num_fused += 1
        else:
            report_slow_path(f"`{type(mlp).__name__}` is not fused, so it runs as several ops", cause)
    has_experts = any("Experts" in type(module).__name__ for module in modules)
    if not (mlps or has_experts):
        cause = "no module of the model holds just one, as where they are written inline in its layers"
        report_slow_path("The MLPs are not fused, so they run as several ops", cause)
    return Fusions("MLPs", num_fused, len(mlps))


def _linear_names(module: nn.Module) -> set[str]:
    return {name for name, layer in module.named_children() if isinstance(layer, Linear)}


def _is_mlp(module: nn.Module) -> bool:
    names = _linear_names(module)
    if names.issuperset(_NAMES):
        return True
    return bool(names) and type(module).__name__.endswith("MLP")


def _fuse(mlp: Any, ops: Ops) -> str | None:
    """Have `mlp` call our kernel. If it cannot, return the cause."""
    if not _linear_names(mlp).issuperset(_NAMES):
        return "its layers are not `gate_proj`, `up_proj` and `down_proj`"
    if _exchanges_results(mlp):
        return "the ranks exchange results between its layers"
    has_more_weights = any(not name.startswith(_NAMES) for name in mlp.state_dict())
    takes_one_input = mlp.forward.__code__.co_argcount == 2  # beside `self`
    if has_more_weights or not takes_one_input:
        return "it has further weights or inputs"
    activation = _activation_of(mlp)
    if activation is None:
        return "its results are not a plain gated MLP's"
    layers = mlp._modules  # the dict itself, since LoRA replaces its entries later
    replace_forward(mlp, partial(_fused, ops, layers, activation, mlp.forward))
    mlp.mlp_form = MlpForm(up="gate_proj", rest="up_proj", is_gated=True)
    return None


def _exchanges_results(mlp: Any) -> bool:
    """Say whether a layer of `mlp` is sharded by itself, so that it gathers its outputs or cuts its input."""
    for layer in (mlp.gate_proj, mlp.up_proj):
        if type(layer).join_ranks is not Linear.join_ranks:
            return True
    return type(mlp.down_proj).own_inputs is not Linear.own_inputs


def _activation_of(mlp: Any) -> Activation | None:
    """Return the activation with which `mlp` is a plain gated MLP, if there is one.

    Its layers are made to return random numbers, and to note their inputs. Those show what lies between them.
    """
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(4, 1, 4, 16, generator=generator)
    x, from_gate, from_up, from_down = drawn * torch.tensor(_ROW_SCALES)
    results = {"gate_proj": from_gate, "up_proj": from_up, "down_proj": from_down}
    inputs: dict[str, list[Tensor]] = defaultdict(list)

    def stand_in(name: str, rows: Tensor) -> Tensor:
        inputs[name].append(rows.clone())
        return results[name].clone()

    with ExitStack() as stack:
        for name in _NAMES:
            layer = getattr(mlp, name)
            stack.enter_context(replacing_forward(layer, partial(stand_in, name)))
        try:
            output = mlp(x.clone())
            (to_gate,) = inputs["gate_proj"]
            (to_up,) = inputs["up_proj"]
            (to_down,) = inputs["down_proj"]
            passes_input_on = to_gate.equal(x) and to_up.equal(x)
            is_plain = passes_input_on and output.equal(from_down)
        except Exception:  # it does more
            return None
    if not is_plain or to_down.shape != from_gate.shape:
        return None
    gate_and_up = torch.cat([from_gate, from_up], dim=-1)
    for activation in get_args(Activation):
        expected = reference.activate(gate_and_up, activation, gated=True)
        if torch.allclose(to_down, expected, rtol=1e-5, atol=2e-5):
            return activation
    return None


def _fused(
    ops: Any, layers: dict[str, Any], activation: Activation, own: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """Run the kernel, or the MLP's `own` forward if the kernel cannot take its layers as they are."""
    gate = packed_product(layers["gate_proj"])
    up = packed_product(layers["up_proj"])
    down = packed_product(layers["down_proj"])
    if gate and up and down:
        is_gated = True
        output = ops.fused_mlp(x, gate, down, activation, is_gated, up)
        if output is not None:
            return layers["down_proj"].join_ranks(output)
    return own(x)
