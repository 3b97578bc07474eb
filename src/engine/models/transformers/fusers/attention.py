"""Finds a transformers model's layers of latent or indexed attention, and puts our `forward` in each.

Such a layer cannot go through transformers' attention function, which only gets whole keys and values. A
module keeps its own projections and norms. So they are quantised, sharded and adapted like any others.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from despina.engine.layers.latent_attention import make_dense
from despina.engine.models.transformers.attention_forms import is_pooled, latent_form
from despina.engine.models.transformers.compat import current_run, replace_forward
from despina.engine.models.transformers.fusers.indexed import (
    FusedIndexedLatentAttention,
    FusedPooledAttention,
)
from despina.engine.models.transformers.fusers.latent import FusedLatentAttention
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path

# How a layer is sharded by head, in the words of a `tp_plan`. Each rank keeps indexers and latents whole.
_STYLES = {
    "q_proj": "colwise",
    "q_b_proj": "colwise",
    "k_proj": "colwise",
    "v_proj": "colwise",
    "kv_b_proj": "colwise",
    "o_proj": "rowwise",
}


def _attention_modules(model: Any) -> Iterator[Any]:
    for module in model.get_decoder().modules():
        if hasattr(module, "kv_b_proj") or hasattr(module, "indexer"):
            yield module


def _our_forward(module: Any, config: Any) -> FusedLatentAttention | FusedPooledAttention | None:
    """Return what runs `module` in a trace or a step, if we know its form."""
    form = latent_form(config)
    if form and form.is_indexed:
        return FusedIndexedLatentAttention(module, form)
    if form:
        return FusedLatentAttention(module, form)
    if is_pooled(config):
        return FusedPooledAttention(module)
    return None


def _dispatch(module: Any, *arguments: Any, **options: Any) -> Any:
    run = current_run.get()
    if run is None:
        return type(module).forward(module, *arguments, **options)
    return module.fused_attention.forward(run, *arguments, **options)


def fuse_attention(model: Any) -> None:
    """Run each of the language model's layers of latent or indexed attention on our cache for it."""
    config = model.config.get_text_config(decoder=True)
    for module in _attention_modules(model):
        ours = _our_forward(module, config)
        if ours:
            module.fused_attention = ours
            replace_forward(module, partial(_dispatch, module))


def report_attention(model: Any) -> list[Fusions]:
    """Count `model`'s layers of such attention, if it has any, and report those that are not fused."""
    modules = list(_attention_modules(model))
    if not modules:
        return []
    name = "indexed attention" if hasattr(modules[0], "indexer") else "latent attention"
    num_fused = 0
    for module in modules:
        if hasattr(module, "fused_attention"):
            num_fused += 1
            note_fast_path(name)
        else:
            effect = "Latent attention keeps every head's keys and values, which take far more memory"
            report_slow_path(effect, cause=f"`{type(module).__name__}` is of a form that we lack")
    return [Fusions(f"layers of {name}", num_fused, len(modules))]


def head_styles(model: Any) -> dict[nn.Module, str]:
    """Return the style of each layer that shards such attention by head. Some `tp_plan`s lack them."""
    config = model.config.get_text_config(decoder=True)
    if not (latent_form(config) or is_pooled(config)):
        return {}
    styles = {}
    for module in _attention_modules(model):
        for name, layer in module.named_children():
            if name in _STYLES:
                styles[layer] = _STYLES[name]
    return styles


def layers_not_to_round(model: Any) -> set[nn.Module]:
    """Return the layers of latent attention that a load should not quantise, since that would save nothing.

    An up projection is held dense anyway. An indexer's tiny layer for its heads' weights is like a router.
    """
    if not latent_form(model.config.get_text_config(decoder=True)):
        return set()
    layers = set()
    for module in _attention_modules(model):
        layers.add(module.kv_b_proj)
        indexer = getattr(module, "indexer", None)
        if indexer is not None:
            layers.add(indexer.weights_proj)
    return layers


def make_up_projections_dense(model: nn.Module, like: Tensor) -> None:
    """Keep the up projection of each fused layer of latent attention from being packed."""
    for module in model.modules():
        if isinstance(getattr(module, "fused_attention", None), FusedLatentAttention):
            up_projection: Any = module.kv_b_proj
            make_dense(up_projection, like)
