"""Runs a transformers model's experts as our fused op, through its ExpertsInterface. Its routers stay."""

import math
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from despina.engine.layers.experts import ALIGNMENT, FusedExperts
from despina.engine.layers.spec import Shard
from despina.engine.models.transformers import compat
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops.interface import Activation, Gate
from despina.engine.ops.reference import REFERENCE_OPS, apply_gate
from despina.engine.ops.slow_paths import report_slow_path
from despina.engine.quantization.method import load_matrices
from despina.errors import LoadError, describe

_FUSED = "despina"
_ROW_SCALES = [[1], [3], [30], [300]]  # of a probe's rows; the large ones show a clamp
_UNFUSED = "The experts are not fused, so they run in transformers' slower code, never quantised"


class ExpertsForm(NamedTuple):
    """What a module of experts computes, and how it stores its weights."""

    gate: Gate
    is_interleaved: bool  # the gate's columns alternate with the others
    is_transposed: bool


def fusable_experts(model: Any) -> dict[str, ExpertsForm]:
    """Return the language model's experts by path; none, unless our op can run them all."""
    try:
        return _forms(model)
    except Exception:  # a gate that needs more than its input may raise anything; `report_experts` says what
        return {}


def fuse_experts(
    model: nn.Module, forms: dict[str, ExpertsForm], shard: Shard, like: Tensor
) -> list[FusedExperts]:
    """Move this rank's share of each module's weights into a FusedExperts, and have the module call it."""
    all_fused = []
    for path, form in forms.items():
        module: Any = model.get_submodule(path)
        module.fused = _take_weights(module, form, shard, like)
        if compat.is_llama4_experts(module):
            block_path = path.rpartition(".")[0]
            compat.route_llama4(model.get_submodule(block_path), _fused_forward)
        else:
            compat.set_experts(module, _FUSED)
        all_fused.append(module.fused)
    return all_fused


def report_experts(model: Any, fused: Sized) -> Fusions:
    """Count `model`'s layers of experts. If none are `fused`, report why."""
    if fused:
        return Fusions("layers of experts", len(fused), len(fused))
    paths = []
    for path, module in model.get_decoder().named_modules():
        if path.endswith(".experts") or type(module).__name__.endswith("Experts"):
            paths.append(path)
    try:
        _forms(model)
    except Exception as error:
        report_slow_path(_UNFUSED, describe(error))
    else:
        if paths:
            report_slow_path(_UNFUSED, "they do not use transformers' `ExpertsInterface`", example=paths[0])
    return Fusions("layers of experts", 0, len(paths))


def expert_matrices(module: Any, form: ExpertsForm) -> dict[str, Tensor]:
    """Return each expert's matrices, by names such as `0.gate_proj`."""
    up_names = ("gate_proj", "up_proj") if form.gate.gated else ("up_proj",)
    up, down = _stacks(module, form)
    matrices = {}
    for expert in range(len(up)):
        for name, matrix in zip(up_names, up[expert], strict=True):
            matrices[f"{expert}.{name}"] = matrix
        matrices[f"{expert}.down_proj"] = down[expert, 0]
    return matrices


def _fused_forward(module: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    ids = ids.int().contiguous()
    scores = scores.float().contiguous()
    return module.fused(x.contiguous(), ids, scores)


ExpertsInterface.register(_FUSED, _fused_forward)


def _forms(model: Any) -> dict[str, ExpertsForm]:
    """Return the form of each of the language model's experts, by path. Raise if our op cannot run one."""
    in_decoder = set(model.get_decoder().modules())
    forms = {}
    for path, module in model.named_modules():
        if module in in_decoder and compat.is_experts(module):
            forms[path] = _form_of(module)
    return forms


def _up_name(is_gated: bool) -> str:
    return "gate_up_proj" if is_gated else "up_proj"


def _form_of(module: Any) -> ExpertsForm:
    """Find the gate whose results are `module`'s. Raise if it has more than that and two projections."""
    layout = compat.experts_layout(module)
    known_weights = {_up_name(layout.has_gate), "down_proj"}
    if layout.has_bias:
        known_weights |= {f"{name}_bias" for name in known_weights}
    if layout.has_norm or not known_weights.issuperset(module.state_dict()):
        raise LoadError("they have more than two projections and a gate")
    if any(size % ALIGNMENT for size in module.down_proj.shape[1:]):
        raise LoadError(f"their sizes are not multiples of {ALIGNMENT}")

    # Try each gate of ours on random rows.
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, 32, generator=generator) * torch.tensor(_ROW_SCALES)
    expected = layout.apply_gate(x.clone())
    deinterleaved = x.view(4, 16, 2).mT.flatten(1)
    for is_interleaved, halves in ((False, x), (True, deinterleaved)):
        for gate in _candidate_gates(module, layout):
            actual = apply_gate(halves, gate)
            if torch.allclose(actual, expected, rtol=1e-5, atol=2e-5):
                return ExpertsForm(gate, is_interleaved, layout.is_transposed)
    raise LoadError("their gate is of a kind that we lack")


def _candidate_gates(module: Any, layout: compat.ExpertsLayout) -> Iterator[Gate]:
    """Yield each gate that our op has, with no clamp or at any limit that `module` names."""
    limits = [math.inf]
    for name, value in vars(module).items():
        if "limit" in name and value:
            limits.append(float(value))
    for limit in limits:
        for offset in (0.0, 1.0):
            for activation in get_args(Activation):
                yield Gate(activation, layout.has_gate, limit, offset, layout.has_bias)


def _take_weights(module: Any, form: ExpertsForm, shard: Shard, like: Tensor) -> FusedExperts:
    """Remove `module`'s weights, stored or loaded, and return our layer with this rank's share of them."""
    up, down = _stacks(module, form)
    up_name = _up_name(form.gate.gated)
    _take(module, up_name)
    _take(module, "down_proj")
    up_bias = _take(module, f"{up_name}_bias")
    if up_bias is not None:
        up_bias = _split_gate(up_bias, form)
    down_bias = _take(module, "down_proj_bias")
    if down_bias is not None:
        down_bias = down_bias[:, None]
    stored = vars(module).pop("stored", None)

    num_experts, _, hidden_size, mlp_size = down.shape
    with torch.device("meta"):
        fused = FusedExperts(num_experts, hidden_size, mlp_size, form.gate, shard)
    if not stored:
        fused.up.adopt(up, up_bias)
        fused.down.adopt(down, down_bias)
        return fused
    fused.up.adopt(None, up_bias)
    fused.down.adopt(None, down_bias)
    for layer in (fused.up, fused.down):
        load_matrices(layer, stored, like)
        layer.method.process_weights_after_loading(layer, REFERENCE_OPS, keeps_weight=False)
    return fused


def _take(module: nn.Module, name: str) -> Any:
    """Remove a weight, which may be a stand-in that is a plain attribute, and return it."""
    on_host = module.__dict__.pop(name, None)
    return module._parameters.pop(name, on_host)


def _stacks(module: Any, form: ExpertsForm) -> tuple[Tensor, Tensor]:
    """View both projections' weights as [experts, matrices, rows, columns]."""
    up = getattr(module, _up_name(form.gate.gated))
    down = module.down_proj
    if form.is_transposed:
        up = up.mT
        down = down.mT
    return _split_gate(up, form), down[:, None]


def _split_gate(stack: Tensor, form: ExpertsForm) -> Tensor:
    """View the first projection's [experts, rows, ...] as [experts, matrices, rows of each, ...]."""
    num_matrices = 2 if form.gate.gated else 1
    if form.is_interleaved:
        return stack.unflatten(1, (-1, num_matrices)).transpose(1, 2)
    return stack.unflatten(1, (num_matrices, -1))
