"""Builds a model runner on one device: ops, weights, adapters, the KV pool and CUDA graphs."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from filelock import FileLock
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.layers.spec import ModelSpec, Shard
from despina.engine.layers.tower import BLOCK_SIZE
from despina.engine.lora.manager import LoRAManager
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily, served_media
from despina.engine.models.native.loader import load_model, random_model
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.interface import Ops
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.selection import cpu_kernels, select_ops
from despina.engine.parallel.group import all_reduce_min
from despina.engine.parallel.rank_runner import RankRunner
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.startup.capture import set_up_graphs
from despina.engine.startup.device import choose_dtype
from despina.engine.startup.memory import (
    cpu_pool_bytes,
    dummy_batch,
    gpu_share,
    profile_gpu,
    used_outside_torch,
)
from despina.engine.startup.reports import report_fusions, report_other_ranks, report_tower
from despina.engine.startup.warm_up import warm_up
from despina.errors import LoadError

if TYPE_CHECKING:
    from despina.engine.models.transformers.family import HfFamily

logger = logging.getLogger(__name__)

# On a CPU a larger step is no more efficient, and keeps the running streams waiting.
DEFAULT_TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}
# The prompt and encoder work that a step may add to its decodes: about 35 ms on an H100, 1 s on two cores.
_PREFILL_FLOPS = {"cpu": 1e11, "cuda": 2e13}
_MIN_PREFILL_TOKENS = 512  # smaller matrix multiplications would not saturate the device


def prefill_budget(model: Model, settings: Settings) -> int:
    """Bound a step's prompt work beside decodes, in tokens. A token budget that the user set is never cut."""
    affordable = int(_PREFILL_FLOPS[model.device.type] / model.flops_per_token) // 128 * 128
    return max(affordable, settings.max_num_batched_tokens or _MIN_PREFILL_TOKENS)


def max_speculative_rows(limits: SchedulerLimits, device: torch.device) -> int:
    """Bound a step with proposals: graphs cover it, and its logits are a full batch's, or 128 rows."""
    return min(limits.token_budget, min(max(limits.max_num_reqs, 128), 512) if device.type == "cuda" else 64)


def _runner_type(model: Model) -> type[ModelRunner]:
    return RankRunner if model.shard.num_ranks > 1 else ModelRunner


def _count_blocks(
    model: Model,
    family: Family,
    settings: Settings,
    token_budget: int,
    max_length: int,
    num_instances: int,
    used_at_start: int,
    draft: KVLayout | None,
) -> tuple[int, int]:
    """Return the KV pool's number of blocks, and the bytes that steps need beside it (0 if not profiled)."""
    headroom = 0
    layout = KVLayout.of(model.decoder.spec, settings.block_size, model.kv_dtype)
    if settings.num_gpu_blocks_override:  # which counts blocks of `block_size` tokens in all layers
        return layout.blocks_to_keep(settings.num_gpu_blocks_override * settings.block_size), headroom
    if settings.kv_cache_memory_bytes:
        pool_bytes = settings.kv_cache_memory_bytes
        remedy = "raise `kv_cache_memory_bytes`"
    elif model.device.type == "cpu":
        pool_bytes = cpu_pool_bytes() // num_instances // model.shard.num_ranks
        remedy = "lower `block_size`"
    else:
        scheduled = dummy_batch(family, settings, token_budget, max_length, layout)
        profile = profile_gpu(model, scheduled, settings.block_size, used_at_start, _runner_type(model))
        share = gpu_share(settings.gpu_memory_utilization, num_instances)
        pool_bytes = profile.pool_bytes(share, model.encoder is not None)
        headroom = profile.headroom(model.encoder is not None)
        sizes = ", ".join(f"{name} {size / 2**30:.1f} GiB" for name, size in vars(profile).items())
        logger.info("GPU memory: %s", sizes)
        remedy = (
            "raise `gpu_memory_utilization`, lower that of other models on this GPU, "
            f"or lower `max_num_batched_tokens` (GPU memory: {sizes})"
        )
    # A draft model keeps as many tokens.
    for_draft = draft.bytes_per_block * draft.blocks_per_token / layout.blocks_per_token if draft else 0
    num_blocks = int(pool_bytes // (layout.bytes_per_block + for_draft))
    if num_blocks < layout.blocks_to_keep(1):
        raise LoadError(f"there is no memory left for the KV pool; {remedy}")
    return num_blocks, headroom


def _context_length(
    limits: SchedulerLimits, max_length: int, settings: Settings, device: torch.device
) -> int:
    """Fit `max_length` to the KV pool. A length that the user set is never lowered."""
    if (fitting := limits.max_tokens()) >= max_length:
        return max_length
    if not settings.max_model_len:
        logger.warning("The KV pool limits a request to %d tokens, of the model's %d", fitting, max_length)
        return fitting
    if settings.num_gpu_blocks_override:
        pool_setting = "num_gpu_blocks_override"
    elif settings.kv_cache_memory_bytes or device.type == "cpu":
        pool_setting = "kv_cache_memory_bytes"
    else:
        pool_setting = "gpu_memory_utilization"
    raise LoadError(
        f"`max_model_len` is {max_length}, but the KV pool holds a request of at most {fitting} tokens; "
        f"lower it, leave it out, or raise `{pool_setting}`"
    )


def _choose_ops(
    family: Family, settings: Settings, like: Tensor, precision: torch.dtype | None, spec: ModelSpec
) -> Ops:
    device = like.device
    dtype = like.dtype
    kv_dtype = None if settings.kv_cache_dtype == "auto" else FP8
    base = replace(spec.op_shapes(device, dtype, settings.block_size), precision=precision, kv_dtype=kv_dtype)
    first, *others = dict.fromkeys(layer.spec.fit(base) for layer in spec.attention_layers)
    shapes = [first, *(replace(one, router=None, gate=None, states=()) for one in others)]
    if isinstance(family, MediaFamily) and (tower := family.tower_spec()) and spec.shard.rank == 0:
        shapes.append(replace(tower.op_shapes(device, dtype, BLOCK_SIZE), precision=precision))
    return select_ops(*shapes)


def load_weights(
    family: Family,
    settings: Settings,
    device: torch.device,
    spec: ModelSpec,
    turn: Callable[[], None] = lambda: None,
) -> Model:
    """Load the weights and choose the ops. `turn` waits for the device, which compiling need not."""
    dtype = choose_dtype(settings.dtype, family.config.dtype, device, spec.overflows_float16)
    precision = None
    if device.type == "cpu" and dtype == torch.bfloat16 and cpu_kernels():  # which pass on float32
        dtype, precision = torch.float32, dtype
    like = torch.empty(0, dtype=dtype, device=device)
    shard = spec.shard
    choose_ops = partial(_choose_ops, family, settings, like, precision)
    seed = (settings.seed or 0) if settings.load_format == "dummy" else None
    if family.in_transformers_code:
        from despina.engine.models.transformers.loader import load_hf_model
        from despina.engine.models.transformers.proof import (
            prove_model,  # transformers' model code takes seconds to import
        )

        turn()
        family = cast("HfFamily", family)
        proven = load_hf_model(family, choose_ops, device, dtype, shard, seed, precision)
        proven.process_weights_after_loading()
        prove_model(proven, family, settings)
        return proven
    ops = choose_ops(spec)
    turn()
    model = (
        load_model(family, ops, device, dtype, shard)
        if seed is None
        else random_model(family, ops, device, dtype, seed, shard)
    )
    model.process_weights_after_loading()
    return model


@contextmanager
def gpu_load_lock(device: torch.device) -> Iterator[None]:
    """Wait for other loads onto the same GPU. Each would count the same free memory as its own."""
    # As a singleton, the lock can be taken again by the thread that holds it.
    name = f"despina-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # no folder to write to, or one without locks
            stack.enter_context(FileLock(Path(tempfile.gettempdir()) / name, is_singleton=True))
        yield


def load_runner(
    family: Family,
    settings: Settings,
    device: torch.device,
    adapters: Mapping[str, str],
    num_instances: int = 1,
    rank: int = 0,
    num_blocks: int | None = None,
    draft: KVLayout | None = None,
) -> tuple[ModelRunner, SchedulerLimits]:
    spec = family.decoder_spec().sharded(
        shard := Shard(rank, settings.tensor_parallel_size, settings.enable_expert_parallel)
    )
    max_length = settings.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise LoadError(f"`max_model_len` is {max_length}, but the model has {spec.max_positions} positions")
    with ExitStack() as stack:
        used_at_start = 0

        def take_turn() -> None:
            nonlocal used_at_start
            if device.type == "cuda":
                if shard.num_ranks == 1:  # every rank loads at the same time, so ranks cannot take turns
                    stack.enter_context(gpu_load_lock(device))
                used_at_start = used_outside_torch()

        model = load_weights(family, settings, device, spec, take_turn)
        if settings.kv_cache_dtype != "auto":
            model.kv_dtype = FP8
            model.decoder.set_kv_scales(
                {} if settings.load_format == "dummy" else WeightFiles(family).kv_scales()
            )
        return _build_runner(
            model, family, settings, adapters, max_length, num_instances, used_at_start, num_blocks, draft
        )


def _build_runner(
    model: Model,
    family: Family,
    settings: Settings,
    adapters: Mapping[str, str],
    max_length: int,
    num_instances: int,
    used_at_start: int,
    num_blocks: int | None,
    draft: KVLayout | None,
) -> tuple[ModelRunner, SchedulerLimits]:
    spec = model.decoder.spec
    device = model.device
    block_size = settings.block_size
    layout = KVLayout.of(spec, block_size, model.kv_dtype)
    min_of_ranks = all_reduce_min if settings.tensor_parallel_size > 1 else int
    lora = None
    if adapters or settings.runtime_lora_dir:  # before the profile run, which so counts the slots
        lora = LoRAManager(model, family, settings, adapters, min_of_ranks)
    min_of_ranks(0)  # a barrier on Gloo, which notices a rank whose load has failed; NCCL would wait for it

    if device.type == "cuda":
        warm_up(model, family, settings, max_length, _runner_type(model))
    token_budget = settings.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET[device.type]
    own_blocks, headroom = (
        (num_blocks, 0)
        if num_blocks
        else _count_blocks(
            model, family, settings, token_budget, max_length, num_instances, used_at_start, draft
        )
    )
    num_blocks = min_of_ranks(own_blocks)
    limits = SchedulerLimits(
        num_blocks,
        block_size,
        min(settings.max_num_seqs, token_budget, num_blocks),
        token_budget,
        settings.enable_prefix_caching,
        settings.enable_chunked_prefill,
        layout.groups,
        lora.num_slots if lora else 0,
        prefill_budget(model, settings),
        math.inf if settings.max_num_batched_tokens else model.flops_per_token / spec.flops_per_key,
        encoder_adapters=frozenset(lora.variants if lora else ()),
    )
    context_length = _context_length(limits, max_length, settings, device)
    sizes = num_blocks, block_size, limits.max_num_reqs, context_length
    max_rows = max_speculative_rows(limits, device) if settings.speculation else 0
    runner = _runner_type(model)(model, *sizes, lora, max_speculative_rows=max_rows, headroom=headroom)
    report_fusions(model)
    if served_media(family, settings):
        report_tower(model, is_adapted=bool(limits.encoder_adapters))
    report_other_ranks(min_of_ranks)
    set_up_graphs(runner, settings.enforce_eager)
    runner.reserve_headroom()
    num_tokens = num_blocks * context_length // limits.num_text_blocks(context_length, 1)
    message = "Loaded %s on %s in %s, with %s of the decoder's weights and KV for %d tokens"
    num_weights = f"{model.num_decoder_weights:,}"
    logger.info(message, settings.model, device, model.precision, num_weights, num_tokens)
    return runner, limits
