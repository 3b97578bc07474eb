"""Runs a transformers module of latent attention (MLA) on a cache of latents."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.engine.kv_cache.inputs import StepCache
from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.layers.latent_attention import LatentQueries, UpProjection, attend
from despina.engine.layers.transformer import scaled
from despina.engine.models.transformers.attention_calls import check_rows
from despina.engine.models.transformers.attention_forms import LatentForm, latent_layer
from despina.engine.models.transformers.compat import LATENT_ATTENTION
from despina.engine.models.transformers.fusers.rotary import as_cos_sin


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
        config = module.config
        num_heads = module.kv_b_proj.out_features // (config.qk_nope_head_dim + config.v_head_dim)
        self.layer: AttentionLayer = latent_layer(config, form, module.layer_idx, num_heads)

    def forward(self, run: Any, hidden_states: Tensor, *, position_embeddings: Any, **_: Any) -> Any:
        cache = run.next_cache(self.layer, self.module.layer_idx)
        projections = self.project(hidden_states)
        if cache is None:
            return self.output(self.traced(projections)), None
        if self.form.grows_queries:
            growth = run.once("query growth", partial(self._growth, run.inputs.positions, run.dtype))
            projections.queries.mul_(growth)
            projections.rotary_queries.mul_(growth)
        queries = self.store(run, cache, projections, self.cos_sin(run, position_embeddings))
        attended = attend(run.ops, self.up_projection(), queries, cache)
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
        """Stand in for attention in a trace, with zeros. The up projection runs, so that it is seen."""
        check_rows(projections.latents)
        self.module.kv_b_proj(projections.latents[None])
        num_tokens, num_heads, _ = projections.queries.shape
        return projections.queries.new_zeros(num_tokens, num_heads, self.module.config.v_head_dim)

    def cos_sin(self, run: Any, position_embeddings: Any) -> Tensor:
        """Return the step's rotations as the ops take them. The first layer makes them for all."""
        rotary_size = self.module.config.qk_rope_head_dim
        return run.once("cos_sin", partial(_cos_sin, position_embeddings, rotary_size))

    def store(self, run: Any, cache: StepCache, projections: Projections, cos_sin: Tensor) -> LatentQueries:
        """Write the step's latents and rotated keys to the cache, and return the rotated queries."""
        stored_scale, _ = cache.scales  # a checkpoint's scale for the keys is the one for the latents
        rotated = run.ops.store_latents(
            projections.rotary_queries,
            scaled(projections.latents, 1 / stored_scale),
            scaled(projections.rotary_keys, 1 / stored_scale),
            cos_sin,
            self.form.is_interleaved,
            cache.slots,
            cache.pages.keys,
        )
        return LatentQueries(projections.queries, rotated, self.module.scaling)

    def up_projection(self) -> UpProjection:
        kind: Any = self.layer.spec.kind
        return UpProjection(self.module.kv_b_proj, kind)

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
