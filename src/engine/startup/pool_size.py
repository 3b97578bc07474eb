"""Decides how many blocks the KV pool gets."""

import logging
from typing import NamedTuple

import torch

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.startup.memory import (
    GpuProfile,
    cpu_pool_bytes,
    dummy_batch,
    dummy_pooled_batch,
    gpu_share,
    profile_gpu,
)
from despina.errors import LoadError

logger = logging.getLogger(__name__)


class OtherClaims(NamedTuple):
    """What else needs the device's memory."""

    num_instances: int = 1  # of this model, on the same device
    used_at_start: int = 0  # the bytes that our CUDA context and other processes held before the load
    draft: KVLayout | None = None  # of a draft model's pool, which keeps as many tokens as ours


class PoolSize(NamedTuple):
    """The size of the KV pool, and the room that steps need beside it."""

    num_blocks: int
    headroom: int = 0  # in bytes; known only from a profile run


def pool_setting(settings: Settings, device: torch.device) -> str:
    """Name the setting that a user should raise to get a larger pool."""
    if settings.num_gpu_blocks_override:
        return "num_gpu_blocks_override"
    if settings.kv_cache_memory_bytes or device.type == "cpu":
        return "kv_cache_memory_bytes"
    return "gpu_memory_utilization"


def size_pool(
    model: Model,
    family: Family,
    settings: Settings,
    claims: OtherClaims,
    *,
    token_budget: int,
    max_length: int,
    runner_type: type[ModelRunner],
) -> PoolSize:
    """Size the pool as the settings say, or else by the memory that the device has left.

    A model with no KV cache gets only the scratch for its largest step, and leaves the rest to other models.
    """
    block_size = settings.block_size
    layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
    if layout.is_scratch:
        num_rows = min(max(token_budget, max_length), settings.max_num_seqs * max_length)
        num_blocks = layout.scratch_blocks(num_rows)
        if model.device.type == "cpu":
            return PoolSize(num_blocks)
        scheduled = dummy_pooled_batch(model, family, settings, num_rows, max_length)
        profile = profile_gpu(model, scheduled, block_size, claims.used_at_start, runner_type)
        logger.info("GPU memory: %s", profile.summary())
        _check_share(profile, gpu_share(settings.gpu_memory_utilization, claims.num_instances))
        headroom = profile.headroom(has_encoder=model.encoder is not None)
        scratch_bytes = num_blocks * layout.bytes_per_block  # the profile run has counted these too
        return PoolSize(num_blocks, max(0, headroom - scratch_bytes))
    if settings.num_gpu_blocks_override:  # which counts blocks of `block_size` tokens in all layers
        num_tokens = settings.num_gpu_blocks_override * block_size
        return PoolSize(layout.blocks_to_keep(num_tokens))

    headroom = 0
    if settings.kv_cache_memory_bytes:
        pool_bytes = settings.kv_cache_memory_bytes
        remedy = "raise `kv_cache_memory_bytes`"
    elif model.device.type == "cpu":
        pool_bytes = cpu_pool_bytes() // claims.num_instances // model.shard.num_ranks
        remedy = "lower `block_size`"
    else:
        scheduled = dummy_batch(family, settings, token_budget, max_length, layout)
        profile = profile_gpu(model, scheduled, block_size, claims.used_at_start, runner_type)
        share = gpu_share(settings.gpu_memory_utilization, claims.num_instances)
        has_encoder = model.encoder is not None
        pool_bytes = profile.pool_bytes(share, has_encoder)
        num_copiers = bool(settings.connectors.host_bytes) + bool(settings.connectors.lmcache)
        if num_copiers:
            from despina.engine.runner.gpu_copier import staging_bytes

            pool_bytes -= num_copiers * staging_bytes(layout.bytes_per_block)
        headroom = profile.headroom(has_encoder)
        logger.info("GPU memory: %s", profile.summary())
        remedy = (
            "raise `gpu_memory_utilization`, lower that of other models on this GPU, "
            f"or lower `max_num_batched_tokens` (GPU memory: {profile.summary()})"
        )

    num_blocks = int(pool_bytes // _bytes_per_block(layout, claims.draft))
    if num_blocks < layout.blocks_to_keep(1):
        raise LoadError(f"there is no memory left for the KV pool; {remedy}")
    return PoolSize(num_blocks, headroom)


def _check_share(profile: GpuProfile, share: float) -> None:
    if profile.weights + profile.activations > share * profile.total:
        raise LoadError(
            "the model and its largest step exceed `gpu_memory_utilization`; raise that, or lower "
            f"`max_num_batched_tokens` or `max_model_len` (GPU memory: {profile.summary()})"
        )


def _bytes_per_block(layout: KVLayout, draft: KVLayout | None) -> float:
    """Count the bytes of one of our blocks, and those that a draft needs for the same tokens."""
    if draft is None:
        return layout.bytes_per_block
    draft_bytes_per_token = draft.bytes_per_block * draft.blocks_per_token
    return layout.bytes_per_block + draft_bytes_per_token / layout.blocks_per_token
