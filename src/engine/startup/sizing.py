"""Estimates the GPU memory that a model needs, without loading its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.linear import Linear
from despina.engine.layers.spec import Shard
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.native.loader import build_model
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.loader import empty_hf_model
from despina.engine.models.transformers.sharding import splits_heads
from despina.engine.models.transformers.trace import state_shapes
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.quantization.schemes import Quantization, Scheme
from despina.engine.request import Prompt
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.startup.loading import DEFAULT_TOKEN_BUDGET
from despina.engine.startup.memory import MAX_CONTEXT_BYTES, GpuProfile

_DTYPE = torch.bfloat16
_LOGIT_COPIES = 6  # that the costliest sampling holds at once


def _bytes_per_weight(scheme: Scheme) -> float:
    is_by_group = scheme.group_size and scheme.block_rows == 1
    return scheme.bits / 8 + ((2 + scheme.has_zeros) / scheme.group_size if is_by_group else 0)


def _bytes_saved(decoder: nn.Module, quantization: Quantization | None) -> int:
    """Estimate how much smaller than in 16 bits the layers of `decoder` are."""
    if not (quantization and quantization.schemes):
        return 0
    saved = 0
    for path, layer in decoder.named_modules(prefix="model"):
        is_matrix = isinstance(layer, Linear | nn.Linear) and ".layers." in path
        if is_matrix and (scheme := quantization.expected_scheme(path)):
            weight: Any = layer.weight
            saved += int(weight.numel() * (_DTYPE.itemsize - _bytes_per_weight(scheme)))
    if isinstance(decoder, Decoder) and not quantization.method:  # the head becomes int8; a tied one, a copy
        saved += decoder.lm_head.weight.numel() if decoder.lm_head else -decoder.embed_tokens.weight.numel()
    return saved


@dataclass(frozen=True)
class Sizing:
    """A model's memory needs, in bytes. Rank 0 sizes the pool, as the encoder leaves it the least room."""

    weights: int
    rank_weights: int
    activations: int
    layout: KVLayout
    has_encoder: bool

    @classmethod
    def of(cls, family: Family, settings: Settings) -> "Sizing":
        spec = family.decoder_spec().sharded(
            Shard(0, settings.tensor_parallel_size, settings.enable_expert_parallel)
        )

        def weight_bytes(shard: Shard) -> int:
            model: Any
            if isinstance(family, HfFamily):
                decoder = (model := empty_hf_model(family, _DTYPE, shard)).get_decoder()  # type: ignore[operator]
            else:
                model = build_model(family, REFERENCE_OPS, torch.device("meta"), _DTYPE, False, shard)
                decoder = model.decoder
            total = sum(parameter.nbytes for parameter in model.parameters())
            return total - _bytes_saved(decoder, family.quantization)

        # An estimate, where a real load measures: a layer's peak activations, and the logits.
        layer_width = 4 * spec.hidden_size + 3 * len(spec.shard.share_of(spec.mlp_size))
        activations = DEFAULT_TOKEN_BUDGET["cuda"] * layer_width * _DTYPE.itemsize
        activations += settings.max_num_seqs * spec.vocab_size * 4 * _LOGIT_COPIES
        layers = spec.attention_layers
        states = spec.states
        if isinstance(family, HfFamily):  # its estimate is for all ranks
            whole = empty_hf_model(family, _DTYPE, Shard())
            if splits_heads(whole, spec.shard.num_ranks):
                own = (
                    one._replace(num_kv_heads=len(spec.shard.share_of(one.num_kv_heads))) for one, _ in layers
                )
                layers = [layer._replace(spec=one) for layer, one in zip(layers, own, strict=True)]
            states = state_shapes(whole) if family.is_recurrent else ()
        return cls(
            weight_bytes(Shard()),
            weight_bytes(spec.shard),
            activations,
            KVLayout(
                layers, settings.block_size, _DTYPE if settings.kv_cache_dtype == "auto" else FP8, states
            ),
            isinstance(family, MediaFamily),
        )

    def num_blocks(self, gpu_bytes: int, utilization: float) -> int:
        profile = GpuProfile(gpu_bytes, gpu_bytes, self.rank_weights, self.activations, MAX_CONTEXT_BYTES)
        pool_bytes = profile.pool_bytes(utilization, self.has_encoder)
        return max(0, pool_bytes // self.layout.bytes_per_block)

    def blocks_of(self, num_tokens: int, media: Prompt | None = None) -> int:
        """Count the blocks that a decoding request with `media` and `num_tokens` of text holds."""
        limits = SchedulerLimits(0, self.layout.block_size, 1, 1, kv_groups=self.layout.groups)
        num_blocks = limits.num_text_blocks(num_tokens + (len(media.token_ids) if media else 0), 1)
        return num_blocks + (limits.num_cross_blocks(media) if media else 0)

    def kv_per_token(self, in_window: bool) -> int:
        """Return a token's bytes on a rank, in the layers that have a window or in those that have none."""
        return self.layout.bytes_per_token(in_window)
