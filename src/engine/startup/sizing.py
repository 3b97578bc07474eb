"""Estimates the GPU memory that a model needs, without loading its weights."""

from dataclasses import dataclass

import torch

from despina.engine.config.settings import Settings
from despina.engine.layers.spec import Shard
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.runner.kv_pool import bytes_per_block, cross_block_size
from despina.engine.scheduler.request import Prompt
from despina.engine.startup.loading import DEFAULT_TOKEN_BUDGET
from despina.engine.startup.memory import MAX_CONTEXT_BYTES, GpuProfile
from despina.engine.weights.loader import build_model

_DTYPE = torch.bfloat16
_LOGIT_COPIES = 6  # that the costliest sampling holds at once


@dataclass(frozen=True)
class Sizing:
    """A model's memory needs, in bytes. Rank 0 sizes the pool, as the encoder leaves it the least room."""

    weights: int
    rank_weights: int
    rank_kv_per_token: int
    activations: int
    block_size: int
    cross_block_size: int
    has_encoder: bool

    @classmethod
    def of(cls, family: Family, settings: Settings) -> "Sizing":
        spec = family.decoder_spec().sharded(Shard(0, settings.tensor_parallel_size))

        def weight_bytes(shard: Shard) -> int:
            model = build_model(family, REFERENCE_OPS, torch.device("meta"), _DTYPE, False, shard)
            return sum(parameter.nbytes for parameter in model.parameters())

        # An estimate, where a real load measures: a layer's peak activations, and the logits.
        layer_width = 4 * spec.hidden_size + 3 * len(spec.shard.share_of(spec.mlp_size))
        activations = DEFAULT_TOKEN_BUDGET["cuda"] * layer_width * _DTYPE.itemsize
        activations += settings.max_num_seqs * spec.vocab_size * 4 * _LOGIT_COPIES
        return cls(
            weight_bytes(Shard()),
            weight_bytes(spec.shard),
            bytes_per_block(spec, 1, _DTYPE),
            activations,
            settings.block_size,
            cross_block_size(spec, settings.block_size),
            isinstance(family, MediaFamily),
        )

    def num_blocks(self, gpu_bytes: int, utilization: float) -> int:
        profile = GpuProfile(gpu_bytes, gpu_bytes, self.rank_weights, self.activations, MAX_CONTEXT_BYTES)
        pool_bytes = profile.pool_bytes(utilization, self.has_encoder)
        return max(0, pool_bytes // (self.rank_kv_per_token * self.block_size))

    def blocks_of(self, num_tokens: int, media: Prompt | None = None) -> int:
        """Count the blocks of a request with `media` and `num_tokens` of text, prompt and output."""
        num_tokens += len(media.token_ids) if media else 0
        num_keys = media.num_cross_keys if media else 0
        return -(-num_tokens // self.block_size) - (-num_keys // self.cross_block_size)
