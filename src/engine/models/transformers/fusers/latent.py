"""Runs a transformers model's latent attention (MLA) on a cache of latents.

A module keeps its own projections and norms. So they are quantised, sharded and adapted like any others.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import StepCache
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.layers.latent_attention import UpProjection, attend, make_dense
from despina.engine.layers.transformer import scaled
from despina.engine.models.transformers.attention_calls import check_rows
from despina.engine.models.transformers.compat import LATENT_ATTENTION, current_run, replace_forward
from despina.engine.models.transformers.fusers.report import Fusions
from despina.engine.models.transformers.fusers.rotary import as_cos_sin
from despina.engine.models.transformers.latent_forms import LatentForm, latent_form, latent_spec
from despina.engine.ops.slow_paths import note_fast_path, report_slow_path

# How a layer is sharded by head, in the words of a `tp_plan`. Every rank computes and keeps the latents.
_STYLES = {"q_proj": "colwise", "q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}


class Projections(NamedTuple):
    """What a layer makes of a step's tokens before it rotates them."""

    query_latents: Tensor | None  # [1, tokens, size], if the queries are compressed too
    queries: Tensor  # [tokens, heads, size], as is the next
    rotary_queries: Tensor
    latents: Tensor  # [tokens, size], as is the next
    rotary_keys: Tensor


class FusedLatentAttention:
    """The `forward` of one module of latent attention, in a trace or in a step."""

    def __init__(self, module: Any, form: LatentForm) -> None:
        LATENT_ATTENTION.find(module)
        self.module = module
        self.form = form

    def install(self) -> None:
        self.module.fused_latent = self
        replace_forward(self.module, self._dispatch)

    def _dispatch(self, *arguments: Any, **options: Any) -> Any:
        run = current_run.get()
        if run is None:
            return type(self.module).forward(self.module, *arguments, **options)
        return self.forward(run, *arguments, **options)

    @property
    def spec(self) -> AttentionSpec:
        """The layer's attention, with the heads that this rank has."""
        config = self.module.config
        num_heads = self.module.kv_b_proj.out_features // (config.qk_nope_head_dim + config.v_head_dim)
        return latent_spec(config, num_heads)

    def forward(self, run: Any, hidden_states: Tensor, *, position_embeddings: Any, **_: Any) -> Any:
        module = self.module
        spec = self.spec
        cache = run.next_cache(AttentionLayer(spec), module.layer_idx)
        projections = self.project(hidden_states)
        if cache is None:
            return self.output(self.traced(projections)), None
        if self.form.grows_queries:
            growth = run.once("query growth", partial(self._growth, run.inputs.positions, run.dtype))
            projections.queries.mul_(growth)
            projections.rotary_queries.mul_(growth)
        rotary_queries = self.store(run, cache, projections, position_embeddings)
        up = UpProjection(module.kv_b_proj, spec.kind)  # type: ignore[arg-type]
        attended = attend(run.ops, up, projections.queries, rotary_queries, cache, module.scaling)
        return self.output(attended), None

    def project(self, hidden_states: Tensor) -> Projections:
        """Run the layers before attention on `hidden_states` [1, tokens, size]."""
        module = self.module
        config = module.config
        query_latents = None
        if getattr(module, "q_b_proj", None) is None:
            queries = module.q_proj(hidden_states)
        else:
            query_latents = module.q_a_layernorm(module.q_a_proj(hidden_states))
            queries = module.q_b_proj(query_latents)
        key_size = config.qk_nope_head_dim
        heads = queries[0].unflatten(1, (-1, key_size + config.qk_rope_head_dim))
        compressed = module.kv_a_proj_with_mqa(hidden_states)
        latents = module.kv_a_layernorm(compressed[..., : config.kv_lora_rank])
        return Projections(
            query_latents=query_latents,
            queries=heads[..., :key_size],
            rotary_queries=heads[..., key_size:],
            latents=latents[0],
            rotary_keys=compressed[0, :, config.kv_lora_rank :],
        )

    def traced(self, projections: Projections) -> Tensor:
        """Stand in for attention in a trace, with zeros. The up projection runs, so that the trace sees it."""
        check_rows(projections.latents)
        self.module.kv_b_proj(projections.latents[None])
        num_tokens, num_heads, _ = projections.queries.shape
        return projections.queries.new_zeros(num_tokens, num_heads, self.module.config.v_head_dim)

    def store(self, run: Any, cache: StepCache, projections: Projections, position_embeddings: Any) -> Tensor:
        """Write the step's latents and rotated keys to the cache, and return the rotated queries."""
        rotary_size = projections.rotary_keys.shape[1]
        cos_sin = run.once("latent cos_sin", partial(_cos_sin, position_embeddings, rotary_size))
        stored_scale, _ = cache.scales  # a checkpoint's scale for the keys is the one for the latents
        return run.ops.store_latents(
            projections.rotary_queries,
            scaled(projections.latents, 1 / stored_scale),
            scaled(projections.rotary_keys, 1 / stored_scale),
            cos_sin,
            self.form.is_interleaved,
            cache.slots,
            cache.pages.keys,
        )

    def output(self, attended: Tensor) -> Tensor:
        """Turn attention's result [tokens, heads, value_size] into the module's."""
        return self.module.o_proj(attended.flatten(1)[None])

    def _growth(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        rope = self.module.config.rope_parameters
        num_rises = positions // rope["original_max_position_embeddings"]
        factors = 1 + rope["llama_4_scaling_beta"] * num_rises.float().log1p()
        return factors.to(dtype)[:, None, None]


def _cos_sin(position_embeddings: Any, size: int) -> Tensor:
    if torch.is_tensor(position_embeddings):  # DeepSeek-V2's are complex numbers
        return as_cos_sin(position_embeddings.real, position_embeddings.imag, size)
    cos, sin = position_embeddings
    return as_cos_sin(cos, sin, size)


def _latent_modules(model: Any) -> Iterator[Any]:
    for module in model.get_decoder().modules():
        if hasattr(module, "kv_b_proj"):
            yield module


def fuse_latent_attention(model: Any) -> None:
    """Have each of the language model's layers of latent attention keep only latents, if we know its form."""
    form = latent_form(model.config.get_text_config(decoder=True))
    if form:
        for module in _latent_modules(model):
            FusedLatentAttention(module, form).install()


def report_latent_attention(model: Any) -> list[Fusions]:
    """Count `model`'s layers of latent attention, if it has any, and report those that are not fused."""
    modules = list(_latent_modules(model))
    if not modules:
        return []
    num_fused = 0
    for module in modules:
        if hasattr(module, "fused_latent"):
            num_fused += 1
            note_fast_path("latent attention")
        else:
            effect = "Latent attention keeps every head's keys and values, which take far more memory"
            report_slow_path(effect, cause=f"`{type(module).__name__}` is of a form that we lack")
    return [Fusions("layers of latent attention", num_fused, len(modules))]


def latent_styles(model: Any) -> dict[nn.Module, str]:
    """Return the style of each layer that shards latent attention by head. Some `tp_plan`s lack them."""
    config = model.config.get_text_config(decoder=True)
    styles = {}
    for module in _latent_modules(model):
        if latent_form(config) or hasattr(module, "fused_latent"):
            for name, layer in module.named_children():
                if name in _STYLES:
                    styles[layer] = _STYLES[name]
    return styles


def make_up_projections_dense(model: nn.Module, like: Tensor) -> None:
    """Unpack the up projection of each fused layer, once `model` is loaded."""
    for module in model.modules():
        if hasattr(module, "fused_latent"):
            make_dense(module.get_submodule("kv_b_proj"), like)  # type: ignore[arg-type]
