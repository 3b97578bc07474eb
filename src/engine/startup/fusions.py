"""Reports the fusions that depend on how a model's weights were packed, which is known once they all are."""

from torch import nn

from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import Linear, packed_product
from despina.engine.layers.lora import LoRALinear
from despina.engine.layers.transformer import MlpForm
from despina.engine.ops import reference
from despina.engine.ops.selection import cpu_kernels
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path
from despina.engine.weights.loader import Model


def _mlp_obstacle(mlp: nn.Module, form: MlpForm) -> str | None:
    """Say why `mlp` does not run as the CPU's one kernel. Return None if it does."""
    if any(isinstance(layer, LoRALinear) for layer in mlp.children()):
        return "LoRA adapters apply to their layers"
    up = packed_product(mlp.get_submodule(form.up))
    down = packed_product(mlp.get_submodule("down_proj"))
    rest = None
    if form.rest:
        rest_layer = mlp.get_submodule(form.rest)
        rest = packed_product(rest_layer) or rest_layer
    return cpu_kernels().mlp_obstacle(up, down, form.activation, form.is_gated, rest)


def _report_mlp(path: str, mlp: nn.Module, form: MlpForm) -> None:
    down = next(layer for layer in mlp.get_submodule("down_proj").modules() if isinstance(layer, Linear))
    if not cpu_kernels().gains_by_fusion(down.in_size):
        return
    if cause := _mlp_obstacle(mlp, form):
        report_slow_path("Some MLPs are not fused, so they run as several ops", cause, example=path)
    else:
        note_fast_path("fused MLPs")


def report_fusions(model: Model) -> None:
    """Report `model`'s fused experts, and on a CPU's kernels whether its MLPs are fused."""
    for path, module in model.named_modules():
        if isinstance(module, FusedExperts) and module.ops and module.ops.experts is not reference.experts:
            note_fast_path("fused experts")
        form = getattr(module, "mlp_form", None)
        if form and model.ops.fused_mlp:
            _report_mlp(path, module, form)
