"""Swaps our linear layers into a transformers model, sharded as the model's `tp_plan` says."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from despina.engine.layers.linear import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from despina.engine.layers.spec import Shard
from despina.engine.models.transformers.compat import replacing_forward
from despina.engine.ops.slow_paths import report_slow_path
from despina.engine.quantization.method import load_codes


class _GatheringLinear(VocabParallelEmbedding):
    """A layer sharded by outputs, of which every rank then gets all."""

    def join_ranks(self, output: Tensor) -> Tensor:
        return super().join_ranks(output.flatten(0, -2)).unflatten(0, output.shape[:-1])


class _SplittingLinear(RowParallelLinear):
    """A layer sharded by inputs, of which every rank is given all."""

    def own_inputs(self, x: Tensor) -> Tensor:
        return x[..., self._matrices[""].columns]


_Kind = Callable[..., Linear]
_PAIRED = {
    "colwise": ColumnParallelLinear,
    "unit_colwise": ColumnParallelLinear,
    "rowwise": RowParallelLinear,
}
_STANDING_ALONE = {"colwise_gather_output": _GatheringLinear, "rowwise_split_input": _SplittingLinear}
_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
# For model types that transformers has no `tp_plan` for. OPT's attention cannot work on a share of its heads.
_OWN_PLANS = {"opt": {"model.decoder.layers.*.fc1": "colwise", "model.decoder.layers.*.fc2": "rowwise"}}


def path_of(model: nn.Module, part: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is part)


def swap_linear(model: Any, path: str, kind: _Kind = Linear, shard: Shard = Shard()) -> None:
    """Put our layer in place of the nn.Linear or Conv1D at `path`. Weights that stay whole are not copied."""
    module: Any = model.get_submodule(path)
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    with torch.device("meta"):
        layer = kind(weight.shape[1], len(weight), module.bias is not None, shard)
    ((_, rows, columns),) = layer.matrices("").values()
    if codes := getattr(module, "quantized", None):
        load_codes(layer, {"": codes}, weight.new_empty(0, device=model.device))
    else:
        layer.weight = nn.Parameter(weight[rows, columns].contiguous(), requires_grad=False)
    if module.bias is not None:  # where the ranks' outputs are summed, only rank 0 adds it
        layer.bias = nn.Parameter(module.bias[rows] * (not columns.start), requires_grad=False)
    layer.__dict__ |= {"in_features": layer.in_size, "out_features": layer.out_size}
    model.set_submodule(path, layer)


def _by_kv_head(attention: Any, path: str, block: dict[str, Any]) -> dict[str, _Kind]:
    """Cut keys and values by whole heads, so that ranks replicate them if there are too few."""
    if f"{path}.k_proj" not in block or not hasattr(attention, "head_dim"):
        return {}
    num_heads = attention.k_proj.out_features // attention.head_dim
    return {
        f"{path}.{name}": partial(
            ColumnParallelLinear, unit=getattr(attention, name).out_features // num_heads
        )
        for name in ("k_proj", "v_proj")
        if f"{path}.{name}" in block
    }


def sharding_plan(model: Any, num_ranks: int) -> dict[str, _Kind]:
    """Return the kind of each layer to shard. A block with anything that we cannot shard stays whole."""
    if num_ranks == 1:
        return {}
    tp_plan = model.tp_plan or _OWN_PLANS.get(model.config.model_type, {})
    styles = {re.compile(re.escape(key).replace(r"\*", r"\d+")): one for key, one in tp_plan.items()}
    plan: dict[str, _Kind] = {}
    blocks: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for path, module in model.get_decoder().named_modules(prefix=path_of(model, model.get_decoder())):
        style = next((style for pattern, style in styles.items() if pattern.fullmatch(path)), None)
        is_linear = type(module) is nn.Linear
        if style in _STANDING_ALONE:
            if is_linear and module.out_features % num_ranks == 0:
                plan[path] = _STANDING_ALONE[style]
        elif style and style not in _REPLICATED:
            blocks[path.rpartition(".")[0]][path] = _PAIRED.get(style) if is_linear else None
    for parent, block in blocks.items():
        has_own_weights = any(True for _ in model.get_submodule(parent).parameters(recurse=False))  # as sinks
        if set(block.values()) == set(_PAIRED.values()) and not has_own_weights:
            plan |= block | _by_kv_head(model.get_submodule(parent), parent, block)
    return plan


def report_whole_blocks(model: Any, sharded: Collection[str]) -> None:
    """Report the language model's blocks of linear layers of which none is among the `sharded` paths."""
    decoder = model.get_decoder()
    for path, block in decoder.named_modules(prefix=path_of(model, decoder)):
        layers = [
            f"{path}.{name}"
            for name, layer in block.named_children()
            if isinstance(layer, nn.Linear | Conv1D) and not name.endswith(("gate", "router"))
        ]
        if len(layers) > 1 and not any(layer in sharded for layer in layers):
            effect = f"`{type(block).__name__}` is not sharded, so each rank holds and computes all of it"
            cause = "the `tp_plan` does not cut it by columns and rows, or it has weights such as sinks"
            report_slow_path(effect, cause, example=path)


def splits_heads(model: Any, num_ranks: int) -> bool:
    """Return whether each rank computes only its own heads, and so keeps only their KV."""
    plan = sharding_plan(model, num_ranks).items()
    return any(
        kind is ColumnParallelLinear and path.endswith((".q_proj", ".q_b_proj")) for path, kind in plan
    )


def _from_host(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.device), None if bias is None else bias.to(x.device))


def _on_host(forward: Callable[..., Tensor], x: Tensor, *rest: Tensor) -> Tensor:
    return forward(x.cpu(), *(one.cpu() for one in rest)).to(x.device)


@contextmanager
def kept_on_host(model: nn.Module, paths: list[str]) -> Iterator[None]:
    """Keep the modules at `paths` whole on the host. Experts run there; other weights visit the device."""
    with ExitStack() as stack:
        for module in map(model.get_submodule, paths):
            if hasattr(module, "quantized"):  # its codes are on the host anyway
                continue
            weights: Any = dict(module._parameters)
            module._parameters.clear()  # so that `to` passes them over
            module.__dict__ |= weights
            if "weight" in weights:
                forward = partial(_from_host, weights["weight"], weights["bias"])
            else:
                forward = partial(_on_host, module.forward)
            stack.enter_context(replacing_forward(module, forward))
        yield
