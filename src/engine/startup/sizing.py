"""Estimates the GPU memory that a model needs, without loading its weights."""

from dataclasses import dataclass

import torch

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.spec import ModelSpec, Shard
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.registry import load_backend
from despina.engine.ops.quantized_weight import FP8
from despina.engine.request import Prompt
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.startup.limits import DEFAULT_TOKEN_BUDGET
from despina.engine.startup.memory import MAX_CONTEXT_BYTES, GpuProfile

_DTYPE = torch.bfloat16
_LOGIT_COPIES = 6  # that the costliest sampling holds at once


def _max_step_rows(spec: ModelSpec) -> int:
    """Return the rows of the largest step. With no KV cache, an input that exceeds the budget runs whole."""
    budget = DEFAULT_TOKEN_BUDGET["cuda"]
    return budget if spec.has_kv_cache else max(budget, spec.max_positions)


def _activation_bytes(spec: ModelSpec, max_num_seqs: int) -> int:
    """Estimate what a real load measures in its profile run: a layer's peak activations, and the logits."""
    own_mlp_size = len(spec.shard.share_of(spec.mlp_size))
    layer_width = 4 * spec.hidden_size + 3 * own_mlp_size
    layer_bytes = _max_step_rows(spec) * layer_width * _DTYPE.itemsize
    if not spec.has_kv_cache:
        return layer_bytes
    logit_bytes = max_num_seqs * spec.vocab_size * torch.float32.itemsize
    return layer_bytes + _LOGIT_COPIES * logit_bytes


@dataclass(frozen=True)
class Sizing:
    """A model's memory needs, in bytes. Rank 0 sizes the pool, as the encoder leaves it the least room."""

    weights: int
    rank_weights: int
    activations: int
    layout: KVLayout
    has_encoder: bool
    max_step_rows: int

    @classmethod
    def of(cls, family: Family, settings: Settings) -> "Sizing":
        shard = Shard(0, settings.tensor_parallel_size, settings.enable_expert_parallel)
        spec = family.decoder_spec().sharded(shard)
        size = load_backend(family).size(_DTYPE, shard)
        kv_dtype = _DTYPE if settings.kv_cache_dtype == "auto" else FP8
        return cls(
            weights=size.weight_bytes,
            rank_weights=size.rank_weight_bytes,
            activations=_activation_bytes(spec, settings.max_num_seqs),
            layout=KVLayout(size.layers, settings.block_size, kv_dtype, size.states),
            has_encoder=isinstance(family, MediaFamily),
            max_step_rows=_max_step_rows(spec),
        )

    def bytes_without_cache(self) -> int:
        """Count all that rank 0 of a model with no KV cache takes: its context, weights and largest step."""
        scratch_bytes = self.layout.scratch_blocks(self.max_step_rows) * self.layout.bytes_per_block
        profile = GpuProfile(total=0, free=0, weights=self.rank_weights, activations=self.activations)
        return MAX_CONTEXT_BYTES + self.rank_weights + profile.headroom(self.has_encoder) + scratch_bytes

    def num_blocks(self, gpu_bytes: int, utilization: float) -> int:
        """Count the blocks of the KV pool on an otherwise empty GPU."""
        profile = GpuProfile(
            total=gpu_bytes,
            free=gpu_bytes,
            weights=self.rank_weights,
            activations=self.activations,
            overhead=MAX_CONTEXT_BYTES,
        )
        pool_bytes = profile.pool_bytes(utilization, self.has_encoder)
        return max(0, pool_bytes // self.layout.bytes_per_block)

    def blocks_of(self, num_tokens: int, media: Prompt | None = None) -> int:
        """Count the blocks that a decoding request with `media` and `num_tokens` of text holds."""
        limits = SchedulerLimits(
            num_blocks=0,
            block_size=self.layout.block_size,
            max_num_reqs=1,
            token_budget=1,
            kv_groups=self.layout.groups,
        )
        num_cross_blocks = 0
        if media:
            num_tokens += len(media.token_ids)
            num_cross_blocks = limits.num_cross_blocks(media)
        return limits.num_text_blocks(num_tokens, longest_chunk=1) + num_cross_blocks

    def kv_per_token(self, in_window: bool) -> int:
        """Return a token's bytes on a rank, in the layers that have a window or in those that have none."""
        return self.layout.bytes_per_token(in_window)
