"""Runs a transformers model's experts as our fused op, through its ExpertsInterface. Its routers stay."""

import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from despina.engine.layers.experts import ALIGNMENT, FusedExperts
from despina.engine.layers.spec import Shard
from despina.engine.ops.interface import Activation, Gate
from despina.engine.ops.reference import REFERENCE_OPS, apply_gate
from despina.engine.ops.slow_paths import report_slow_path
from despina.engine.quantization.method import load_codes
from despina.errors import LoadError, describe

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


def _form_of(module: Any) -> ExpertsForm:
    """Find the gate whose results are `module`'s. Raise if it has more than that and two projections."""
    is_gated = _up_name(module) == "gate_up_proj"
    has_bias = getattr(module, "has_bias", False)
    names = {name + end for name in (_up_name(module), "down_proj") for end in ("", "_bias")[: 1 + has_bias]}
    if not names.issuperset(module.state_dict()) or getattr(module, "has_post_expert_norm", False):
        raise LoadError("they have more than two projections and a gate")
    if any(size % ALIGNMENT for size in module.down_proj.shape[1:]):
        raise LoadError(f"their sizes are not multiples of {ALIGNMENT}")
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
    raise LoadError("their gate is of a kind that we lack")


def _forms(model: Any) -> dict[str, ExpertsForm]:
    """Return the form of each of the language model's experts, by path. Raise if our op cannot run one."""
    in_decoder = set(model.get_decoder().modules())
    return {
        path: _form_of(module)
        for path, module in model.named_modules()
        if module in in_decoder and (hasattr(module, "_apply_gate") or type(module).__name__ == _LLAMA4)
    }


def fusable_experts(model: Any) -> dict[str, ExpertsForm]:
    """Return the language model's experts by path; none, unless our op can run them all."""
    try:
        return _forms(model)
    except Exception:  # a gate that needs more than its input may raise anything
        return {}


def report_unfused_experts(model: Any) -> None:
    """Report why none of `model`'s experts are fused, if it has any."""
    effect = "The experts are not fused, so they run in transformers' slower code, never quantised"
    try:
        _forms(model)
    except Exception as error:
        report_slow_path(effect, describe(error))
        return
    for path, module in model.get_decoder().named_modules():
        if path.endswith(".experts") or type(module).__name__.endswith("Experts"):
            report_slow_path(effect, "they do not use transformers' `ExpertsInterface`", example=path)


def _take(module: nn.Module, name: str) -> Any:
    """Remove a weight, which may be kept on the host as a plain attribute, and return it."""
    return module._parameters.pop(name, module.__dict__.pop(name, None))


def _stacks(module: Any, form: ExpertsForm) -> tuple[Tensor, Tensor]:
    """View both projections' weights as [experts, matrices, rows, columns]."""
    up = getattr(module, _up_name(module))
    down = module.down_proj
    up, down = (up.mT, down.mT) if getattr(module, "is_transposed", True) else (up, down)
    return _halves(up, 1 + form.gate.gated, form.is_interleaved), down[:, None]


def expert_matrices(module: Any, form: ExpertsForm) -> dict[str, Tensor]:
    """Return each expert's matrices, by names such as `0.gate_proj`."""
    names = ("gate_proj", "up_proj", "down_proj")[1 - form.gate.gated :]
    matrices = dict[str, Tensor]()
    for expert, (up, down) in enumerate(zip(*_stacks(module, form), strict=True)):
        matrices |= {f"{expert}.{name}": one for name, one in zip(names, [*up, *down], strict=True)}
    return matrices


def fuse_experts(
    model: nn.Module, forms: dict[str, ExpertsForm], shard: Shard, like: Tensor
) -> list[FusedExperts]:
    """Move this rank's share of each module's weights into a FusedExperts, and have the module call it."""
    fused = []
    for path, (gate, is_interleaved) in forms.items():
        module: Any = model.get_submodule(path)
        up, down = _stacks(module, forms[path])
        names = (name + end for name in (_up_name(module), "down_proj") for end in ("", "_bias"))
        _, up_bias, _, down_bias = (_take(module, name) for name in names)
        up_bias = _halves(up_bias, 1 + gate.gated, is_interleaved)
        codes = vars(module).pop("quantized", None)
        with torch.device("meta"):
            module.fused = FusedExperts(len(down), down.shape[2], down.shape[3], gate, shard)
        module.fused.up.adopt(None if codes else up, up_bias)
        module.fused.down.adopt(None if codes else down, _halves(down_bias, 1, False))
        for layer in (module.fused.up, module.fused.down) if codes else ():
            load_codes(layer, codes, like)
            layer.method.process_weights_after_loading(layer, REFERENCE_OPS, keeps_weight=False)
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
