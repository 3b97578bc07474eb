"""Reports the fast and slow paths that show only once a model is loaded and its weights are packed."""

from collections.abc import Callable

from torch import nn

from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import Linear, packed_product
from despina.engine.layers.model import Model
from despina.engine.layers.transformer import MlpForm
from despina.engine.lora.layers import LoRALinear
from despina.engine.ops import reference
from despina.engine.ops.selection import cpu_kernels, report_fallback
from despina.engine.ops.slow_paths import current_record, note_fast_path, report_slow_path
from despina.errors import LoadError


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
    return cpu_kernels().mlp_obstacle(up, down, form.is_gated, rest)


def _report_mlp(path: str, mlp: nn.Module, form: MlpForm) -> None:
    layers = mlp.get_submodule("down_proj").modules()  # LoRA may have wrapped it
    down = next(layer for layer in layers if isinstance(layer, Linear))
    if not cpu_kernels().gains_by_fusion(down.in_size):
        return
    cause = _mlp_obstacle(mlp, form)
    if cause:
        report_slow_path("Some MLPs are not fused, so they run as several ops", cause, example=path)
    else:
        note_fast_path("fused MLPs")


def _is_fused_experts(module: nn.Module) -> bool:
    """Say whether `module` holds experts that run on a kernel, and not on the reference op."""
    if not isinstance(module, FusedExperts) or not module.ops:
        return False
    return module.ops.experts is not reference.experts


def report_fusions(model: Model) -> None:
    """Report `model`'s fused experts, and on a CPU's kernels whether its MLPs are fused."""
    for path, module in model.named_modules():
        if _is_fused_experts(module):
            note_fast_path("fused experts")
        form = getattr(module, "mlp_form", None)
        if form and model.ops.fused_mlp:
            _report_mlp(path, module, form)


def report_tower(model: Model, is_adapted: bool) -> None:
    """Report what the tower lacks, whatever happens to the decoder's graphs."""
    encoder = model.encoder
    if encoder is None:
        return
    is_on_gpu = model.device.type == "cuda"
    if encoder.kernel_obstacle:
        effect = "The tower runs without our kernels or graphs, one item at a time"
        report_slow_path(effect, encoder.kernel_obstacle)
    elif is_on_gpu and encoder.spec and not encoder.fixed_input:
        effect = "The tower has no graphs, so it launches its kernels one by one"
        report_slow_path(effect, cause="its inputs have no fixed shape")
    elif is_on_gpu and encoder.fixed_input and is_adapted:
        effect = "For some requests, the tower launches its kernels one by one"
        report_slow_path(effect, cause="their LoRA adapter changes it")


def report_other_ranks(min_of_ranks: Callable[[int], int]) -> None:
    """Report that another rank has more failures than this one, since all ranks wait for the slowest."""
    own = current_record().num_failures
    most = -min_of_ranks(-own)  # the maximum over the ranks
    if most > own:
        error = LoadError(f"it has had {most} failures, and this rank {own}")
        report_fallback("A fast path of another rank", error, "all ranks wait for it", "see that rank's log")
