"""Builds a model runner on one device: the weights, then the adapters, the KV pool and the graphs."""

import logging
from collections.abc import Mapping

import torch

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.layers.spec import Shard
from despina.engine.lora.manager import LoRAManager
from despina.engine.models.family import Family
from despina.engine.models.media_family import served_media
from despina.engine.ops.slow_paths import note_fast_path
from despina.engine.parallel.group import all_reduce_min
from despina.engine.parallel.rank_runner import RankRunner
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.startup.batch_invariance import settle_batch_invariance
from despina.engine.startup.capture import set_up_graphs
from despina.engine.startup.encoder_settings import check_takes_adapters
from despina.engine.startup.gpu_turn import GpuTurn
from despina.engine.startup.limits import fit_context, scheduler_limits, speculative_rows, step_token_budget
from despina.engine.startup.pool_size import OtherClaims, PoolSize, pool_setting, size_pool
from despina.engine.startup.reports import report_fusions, report_other_ranks, report_tower
from despina.engine.startup.warm_up import warm_up
from despina.engine.startup.weights import load_weights, use_fp8_cache
from despina.errors import LoadError

logger = logging.getLogger(__name__)


def load_runner(
    family: Family,
    settings: Settings,
    device: torch.device,
    adapters: Mapping[str, str],
    num_instances: int = 1,
    *,
    rank: int = 0,
    num_blocks: int | None = None,
    draft: KVLayout | None = None,
) -> tuple[ModelRunner, SchedulerLimits]:
    """Load one rank's share of a model, and return its runner and the limits for its scheduler.

    `adapters` has the folder of each LoRA adapter, by its name. A restart passes the `num_blocks` that the
    pool had before. `draft` is the layout of a draft model's pool, for which this one leaves room.
    """
    shard = Shard(rank, settings.tensor_parallel_size, settings.enable_expert_parallel)
    spec = family.decoder_spec().sharded(shard)
    max_length = settings.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise LoadError(f"`max_model_len` is {max_length}, but the model has {spec.max_positions} positions")
    with GpuTurn(device, shard.num_ranks) as turn:
        model = load_weights(family, settings, device, spec, turn.wait)
        if settings.kv_cache_dtype != "auto":
            use_fp8_cache(model, family, has_random_weights=settings.load_format == "dummy")
        claims = OtherClaims(num_instances, turn.used_at_start, draft)
        return _build_runner(model, family, settings, adapters, max_length, claims, num_blocks=num_blocks)


def _build_runner(
    model: Model,
    family: Family,
    settings: Settings,
    adapters: Mapping[str, str],
    max_length: int,
    claims: OtherClaims,
    *,
    num_blocks: int | None = None,
) -> tuple[ModelRunner, SchedulerLimits]:
    device = model.device
    is_sharded = model.shard.num_ranks > 1
    runner_type = RankRunner if is_sharded else ModelRunner
    min_of_ranks = all_reduce_min if is_sharded else int

    # The adapters and the kernels come first, so that the profile run counts their memory.
    lora = None
    if adapters or settings.runtime_lora_dir:
        check_takes_adapters(model, family)
        lora = LoRAManager(model, family, settings, adapters, min_of_ranks)
    min_of_ranks(0)  # a barrier on Gloo, which notices a rank whose load has failed; NCCL would wait for it
    if device.type == "cuda":
        warm_up(model, family, settings, max_length, runner_type)

    # The KV pool, which has one size on all ranks, and the limits that follow from it.
    token_budget = step_token_budget(model, settings)
    if num_blocks:
        pool = PoolSize(num_blocks)
    else:
        pool = size_pool(
            model,
            family,
            settings,
            claims,
            token_budget=token_budget,
            max_length=max_length,
            runner_type=runner_type,
        )
    num_blocks = min_of_ranks(pool.num_blocks)
    limits = scheduler_limits(model, settings, lora, num_blocks, token_budget)
    is_length_set = bool(settings.max_model_len)
    context_length = fit_context(limits, max_length, is_length_set, pool_setting(settings, device))

    # The runner and its graphs.
    settle_batch_invariance(model)
    runner = runner_type(
        model,
        num_blocks,
        limits.block_size,
        limits.max_num_reqs,
        context_length,
        lora,
        max_speculative_rows=speculative_rows(settings, model, limits),
        headroom=pool.headroom,
    )
    report_fusions(model)
    if model.is_batch_invariant:
        note_fast_path("the same bits in any batch")
    if served_media(family, settings):
        report_tower(model, is_adapted=bool(limits.encoder_adapters))
    report_other_ranks(min_of_ranks)
    set_up_graphs(runner, settings.enforce_eager)
    runner.reserve_headroom()
    _log_load(settings.model, model, limits, context_length)
    return runner, limits


def _log_load(name: str, model: Model, limits: SchedulerLimits, context_length: int) -> None:
    num_weights = f"{model.num_decoder_weights:,}"
    if not limits.has_kv_cache:
        message = "Loaded %s on %s in %s, with %s weights and no KV cache, for inputs of up to %d tokens"
        logger.info(message, name, model.device, model.precision, num_weights, context_length)
        return
    blocks_per_context = limits.num_text_blocks(context_length, 1)
    num_tokens = limits.num_blocks * context_length // blocks_per_context
    message = "Loaded %s on %s in %s, with %s of the decoder's weights and KV for %d tokens"
    logger.info(message, name, model.device, model.precision, num_weights, num_tokens)
