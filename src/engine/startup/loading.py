"""Builds a model runner on one device: ops, weights, adapters, the KV pool and CUDA graphs."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from filelock import FileLock

from despina.engine.config.settings import Settings
from despina.engine.layers.spec import DecoderSpec, Shard
from despina.engine.layers.tower import BLOCK_SIZE
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.ops.interface import Ops
from despina.engine.ops.selection import report_fallback, select_ops
from despina.engine.parallel.group import all_reduce_min
from despina.engine.parallel.rank_runner import RankRunner
from despina.engine.runner.kv_pool import bytes_per_block, cross_block_size
from despina.engine.runner.lora_manager import LoRAManager
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.recorder import cuda_recorder
from despina.engine.scheduler.scheduler import SchedulerLimits
from despina.engine.startup.device import choose_dtype
from despina.engine.startup.memory import (
    cpu_pool_bytes,
    dummy_batch,
    gpu_share,
    profile_gpu,
    used_outside_torch,
)
from despina.engine.startup.warm_up import warm_up
from despina.engine.weights.loader import Model, load_model, random_model
from despina.errors import LoadError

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
) -> tuple[int, int]:
    """Return the KV pool's number of blocks, and the bytes that steps need beside it (0 if not profiled)."""
    headroom = 0
    if settings.num_gpu_blocks_override:
        return settings.num_gpu_blocks_override, headroom
    if settings.kv_cache_memory_bytes:
        pool_bytes, remedy = settings.kv_cache_memory_bytes, "raise `kv_cache_memory_bytes`"
    elif model.device.type == "cpu":
        pool_bytes, remedy = cpu_pool_bytes() // num_instances // model.shard.num_ranks, "lower `block_size`"
    else:
        scheduled = dummy_batch(family, settings, token_budget, max_length)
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
    num_blocks = pool_bytes // bytes_per_block(model.decoder.spec, settings.block_size, model.dtype)
    if num_blocks < 1:
        raise LoadError(f"there is no memory left for the KV pool; {remedy}")
    return num_blocks, headroom


def _choose_ops(
    family: Family, settings: Settings, device: torch.device, spec: DecoderSpec
) -> tuple[Ops, torch.dtype]:
    dtype = choose_dtype(settings.dtype, family.config.dtype, device, spec.overflows_float16)
    shapes = [spec.op_shapes(device, dtype, settings.block_size)]
    if isinstance(family, MediaFamily) and (tower := family.tower_spec()) and spec.shard.rank == 0:
        shapes.append(tower.op_shapes(device, dtype, BLOCK_SIZE))
    return select_ops(*shapes), dtype


def _load_model(
    family: Family, settings: Settings, device: torch.device, shard: Shard, ops: Ops, dtype: torch.dtype
) -> Model:
    if settings.load_format == "dummy":
        model = random_model(family, ops, device, dtype, settings.seed or 0, shard)
    else:
        model = load_model(family, ops, device, dtype, shard)
    model.process_weights_after_loading()
    return model


def _capture_graphs(runner: ModelRunner, can_capture: bool) -> None:
    is_single_rank = runner.model.shard.num_ranks == 1
    try:
        if can_capture:
            runner.capture_graphs(cuda_recorder())
        elif runner.model.ops.record and is_single_rank:  # Gloo's collectives cannot be replayed
            runner.capture_graphs(runner.model.ops.record)
    except Exception as error:
        runner.encoder_cache.runner.graphs.clear()  # their cuBLAS workspace was freed with the failed graphs
        if not is_single_rank:  # the others are waiting inside a collective
            raise LoadError(f"capturing CUDA graphs failed; try `enforce_eager`: {error}") from error
        remedy = 'leave more memory free by lowering "gpu_memory_utilization", or set "enforce_eager": true'
        report_fallback("Capturing graphs", error, "every step launches its kernels one by one", remedy)


@contextmanager
def gpu_load_lock(device: torch.device) -> Iterator[None]:
    """Wait for other loads onto the same GPU. Each would count the same free memory as its own."""
    name = f"despina-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # no folder to write to, or one without locks
            stack.enter_context(FileLock(Path(tempfile.gettempdir()) / name))
        yield


def load_runner(
    family: Family,
    settings: Settings,
    device: torch.device,
    adapters: Mapping[str, str],
    num_instances: int = 1,
    rank: int = 0,
) -> tuple[ModelRunner, SchedulerLimits]:
    spec = family.decoder_spec().sharded(shard := Shard(rank, settings.tensor_parallel_size))
    max_length = settings.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise LoadError(f"`max_model_len` is {max_length}, but the model has {spec.max_positions} positions")
    ops, dtype = _choose_ops(family, settings, device, spec)  # compiles kernels, which needs no lock
    # Every rank loads at the same time, so ranks cannot take turns.
    with gpu_load_lock(device) if device.type == "cuda" and shard.num_ranks == 1 else nullcontext():
        used_at_start = used_outside_torch() if device.type == "cuda" else 0
        model = _load_model(family, settings, device, shard, ops, dtype)
        return _build_runner(model, family, settings, adapters, max_length, num_instances, used_at_start)


def _build_runner(
    model: Model,
    family: Family,
    settings: Settings,
    adapters: Mapping[str, str],
    max_length: int,
    num_instances: int,
    used_at_start: int,
) -> tuple[ModelRunner, SchedulerLimits]:
    spec, device, block_size = model.decoder.spec, model.device, settings.block_size
    min_of_ranks = all_reduce_min if settings.tensor_parallel_size > 1 else int
    folders = {name: Path(folder) for name, folder in adapters.items()}
    lora = LoRAManager(model, family, settings, folders) if folders else None
    min_of_ranks(0)  # a barrier on Gloo, which notices a rank whose load has failed; NCCL would wait for it

    if device.type == "cuda":
        warm_up(model, family, settings, max_length, _runner_type(model))
    token_budget = settings.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET[device.type]
    own_blocks, headroom = _count_blocks(
        model, family, settings, token_budget, max_length, num_instances, used_at_start
    )
    num_blocks = min_of_ranks(own_blocks)
    limits = SchedulerLimits(
        num_blocks,
        block_size,
        min(settings.max_num_seqs, token_budget, num_blocks),
        token_budget,
        settings.enable_prefix_caching,
        settings.enable_chunked_prefill,
        cross_block_size(spec, block_size),
        lora.num_slots if lora else 0,
        prefill_budget(model, settings),
        math.inf if settings.max_num_batched_tokens else model.flops_per_token / spec.flops_per_key,
    )
    context_length = min(max_length, limits.max_tokens_with(num_cross_blocks=0))
    if context_length < max_length:
        message = "The KV pool limits a request to %d tokens, of the model's %d"
        logger.warning(message, context_length, max_length)
    runner = _runner_type(model)(model, num_blocks, block_size, limits.max_num_reqs, context_length, lora)
    if not settings.enforce_eager:
        can_capture = device.type == "cuda" and bool(min_of_ranks(model.ops.capturable))
        _capture_graphs(runner, can_capture)
    # Reserve the activation peak in torch's allocator, so that later models do not count it as free.
    torch.empty(headroom, dtype=torch.uint8, device=device)
    logger.info(
        "Loaded %s on %s in %s, with %s of the decoder's weights and KV for %d tokens",
        *(settings.model, device, model.dtype, f"{model.num_decoder_weights:,}", num_blocks * block_size),
    )
    return runner, limits
