"""Runs a transformers module of indexed (sparse) attention: its indexer, and then only the chosen keys.

transformers multiplies an indexer's scores by constants. They change no choice, so they are left out.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.engine.kv_cache.inputs import StepCache
from despina.engine.kv_cache.kinds.indexed import Indexer
from despina.engine.layers.latent_attention import attend_chosen
from despina.engine.layers.transformer import scaled
from despina.engine.models.transformers.attention_calls import check_rows
from despina.engine.models.transformers.attention_forms import LatentForm, pooled_layer
from despina.engine.models.transformers.compat import INDEXER, POOLED_ATTENTION
from despina.engine.models.transformers.fusers.latent import FusedLatentAttention
from despina.engine.models.transformers.fusers.rotary import as_cos_sin
from despina.engine.ops.interface import ChosenKeys, Selection


class _IndexInputs(NamedTuple):
    """What an indexer makes of a step's tokens before it rotates them."""

    queries: Tensor  # [tokens, heads, size]
    keys: Tensor  # [tokens, size]
    weights: Tensor  # [tokens, heads]


def _choose(run: Any, indexer: Indexer, queries: Tensor, weights: Tensor, cache: StepCache) -> ChosenKeys:
    selection = Selection(indexer.top_k, indexer.pool_size)
    return run.ops.choose_keys(queries, weights, cache.index_pages, cache.batch, selection)


class FusedIndexedLatentAttention(FusedLatentAttention):
    """The `forward` of DeepSeek-V3.2's attention, and of GLM-5's."""

    def __init__(self, module: Any, form: LatentForm) -> None:
        super().__init__(module, form)
        if self.layer.has_indexer:
            INDEXER.find(module.indexer)

    def forward(self, run: Any, hidden_states: Tensor, *, position_embeddings: Any, **options: Any) -> Any:
        cache = run.next_cache(self.layer, self.module.layer_idx)
        projections = self.project(hidden_states)
        index_inputs = None
        if self.layer.has_indexer:
            index_inputs = self._index_inputs(hidden_states, projections.query_latents)
        chosen: Any = options.get("prev_topk_indices")
        if cache is None:
            attended = self.traced(projections)
        else:
            cos_sin = self.cos_sin(run, position_embeddings)
            queries = self.store(run, cache, projections, cos_sin)
            if index_inputs:
                chosen = self._run_indexer(run, index_inputs, cos_sin, cache)
            attended = attend_chosen(run.ops, self.up_projection(), queries, cache, chosen)
        if self.form.shares_choices:
            return self.output(attended), None, chosen
        return self.output(attended), None

    def _index_inputs(self, hidden_states: Tensor, query_latents: Tensor | None) -> _IndexInputs:
        indexer = self.module.indexer
        (queries,) = indexer.wq_b(query_latents)
        (keys,) = indexer.k_norm(indexer.wk(hidden_states))
        weights_dtype = indexer.weights_proj.weight.dtype  # a model in float16 keeps these in float32
        (weights,) = indexer.weights_proj(hidden_states.to(weights_dtype))
        by_head = queries.unflatten(1, (-1, keys.shape[1]))
        return _IndexInputs(by_head, keys, weights.contiguous())

    def _run_indexer(self, run: Any, inputs: _IndexInputs, cos_sin: Tensor, cache: StepCache) -> ChosenKeys:
        indexer = self.layer.spec.indexer
        assert indexer is not None
        queries = run.ops.store_index_keys(
            inputs.queries, inputs.keys, cos_sin, indexer.is_interleaved, cache.slots, cache.index_pages
        )
        return _choose(run, indexer, queries, inputs.weights, cache)


class FusedPooledAttention:
    """The `forward` of Qwen4's attention. An index key is the mean over a pool of tokens.

    A pool may begin in an earlier chunk. So the means are a convolution, whose state is in the KV pool.
    """

    def __init__(self, module: Any) -> None:
        POOLED_ATTENTION.find(module)
        self.module = module
        head_size = module.head_dim
        num_heads = module.o_proj.in_features // head_size
        num_kv_heads = module.k_proj.out_features // head_size
        self.layer = pooled_layer(module.config, num_heads, num_kv_heads)
        assert self.layer.spec.indexer is not None
        self.indexer = self.layer.spec.indexer

    def forward(self, run: Any, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> Any:
        module = self.module
        head_size = module.head_dim
        cache = run.next_cache(self.layer, module.layer_idx)
        cos, sin = position_embeddings
        cos_sin = run.once("cos_sin", partial(as_cos_sin, cos, sin, self.indexer.rotary_size))

        with_gates = module.q_proj(hidden_states).unflatten(2, (-1, 2 * head_size))
        (gates,) = with_gates[..., head_size:].flatten(2)
        (queries,) = module.q_norm(with_gates[..., :head_size])
        (keys,) = module.k_norm(module.k_proj(hidden_states).unflatten(2, (-1, head_size)))
        (values,) = module.v_proj(hidden_states).unflatten(2, (-1, head_size))
        index_inputs, first_cos_sin = self._index_inputs(run, hidden_states, cos_sin)
        if cache is None:
            check_rows(keys)
            return module.o_proj(torch.zeros_like(gates)[None]), None

        ops = run.ops
        key_scale, value_scale = cache.scales
        queries = ops.rotate_and_store(
            queries, keys, values, cos_sin, cache.slots, cache.pages, kv_scales=cache.scales
        )
        chosen = self._run_indexer(run, index_inputs, cos_sin, first_cos_sin, cache)
        scale = module.scaling * key_scale
        attended = ops.attend_chosen(queries.contiguous(), cache.pages, chosen, scale, latent_size=None)
        gated = ops.sigmoid_gate(scaled(attended, value_scale).flatten(1), gates, addend=None)
        return module.o_proj(gated[None]), None

    def _index_inputs(self, run: Any, hidden_states: Tensor, cos_sin: Tensor) -> tuple[_IndexInputs, Tensor]:
        """Return the inputs for the pool that ends at each token, and the rotation of its first token."""
        module = self.module.indexer
        size = self.indexer.size
        heads = module.index_qk_proj(hidden_states).unflatten(2, (-1, size))
        (queries,) = module.q_layernorm(heads[:, :, :-1])
        keys = heads[0, :, -1]
        if self.indexer.pool_size > 1:
            channels = torch.cat([keys.float(), cos_sin], dim=1)
            taps = run.once("pooling", partial(self._pooling_taps, channels))
            pooled = run.convolve(channels, taps, bias=None, silu=False)
            keys = pooled[:, :size].to(keys.dtype)
            cos_sin = pooled[:, size:].contiguous()
        (keys,) = module.k_layernorm(keys[None])
        weights = run.once("index weights", partial(queries.new_ones, queries.shape[:2]))
        return _IndexInputs(queries, keys, weights), cos_sin

    def _pooling_taps(self, channels: Tensor) -> Tensor:
        """Make the weights that average the keys' channels, and delay the others by all but one token."""
        size = self.indexer.size
        pool_size = self.indexer.pool_size
        taps = channels.new_zeros(channels.shape[1], pool_size)
        taps[:size].fill_(1 / pool_size)
        taps[size:, 0].fill_(1)
        return taps

    def _run_indexer(
        self, run: Any, inputs: _IndexInputs, cos_sin: Tensor, first_cos_sin: Tensor, cache: StepCache
    ) -> ChosenKeys:
        """Queries and keys have different rotations. So the first call stores nothing."""
        no_slots = run.once("no slots", partial(torch.full_like, cache.slots, -1))
        pool_slots = run.once("pool slots", partial(self._pool_slots, cache.slots))
        rotate = partial(run.ops.store_index_keys, is_interleaved=False, pages=cache.index_pages)
        queries = rotate(inputs.queries, inputs.keys, cos_sin, slots=no_slots)
        rotate(inputs.queries, inputs.keys, first_cos_sin, slots=pool_slots)
        return _choose(run, self.indexer, queries, inputs.weights, cache)

    def _pool_slots(self, slots: Tensor) -> Tensor:
        """Return the slot of the index key for each token that ends a pool, and -1 for the others."""
        pool_size = self.indexer.pool_size
        ends_pool = slots % pool_size == pool_size - 1
        return torch.where(ends_pool, slots // pool_size, -1)
