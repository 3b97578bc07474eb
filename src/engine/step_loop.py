"""The scheduler and the runner, put together for one model on one device."""

import logging
from dataclasses import dataclass

from despina.engine.core.request import StepOutput
from despina.engine.core.scheduler import Scheduler, SchedulerLimits
from despina.engine.models.family import Family
from despina.engine.ops.selection import report_fallback, select_ops
from despina.engine.runner.device import choose_dtype, open_device
from despina.engine.runner.graphs import cuda_recorder
from despina.engine.runner.kv_pool import bytes_per_block, cross_block_size
from despina.engine.runner.memory import cpu_pool_bytes, heaviest_step, profile_gpu
from despina.engine.runner.packing import pack_weights
from despina.engine.runner.runner import Runner
from despina.engine.runner.weights import Model, load_model, random_model
from despina.engine.settings import Settings
from despina.errors import LoadError

logger = logging.getLogger(__name__)

# On a CPU a larger step is no more efficient, and keeps the running streams waiting.
_DEFAULT_TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}


@dataclass
class StepLoop:
    scheduler: Scheduler
    runner: Runner
    context_length: int  # the longest request, prompt and output, that the model and the pool both hold

    def step(self) -> StepOutput:
        plan = self.scheduler.schedule()
        return self.scheduler.update(plan, self.runner.execute(plan))


def _count_blocks(
    model: Model, family: Family, settings: Settings, token_budget: int, max_length: int
) -> int:
    if settings.num_gpu_blocks_override:
        return settings.num_gpu_blocks_override
    if settings.kv_cache_memory_bytes:
        pool_bytes, remedy = settings.kv_cache_memory_bytes, "raise `kv_cache_memory_bytes`"
    elif model.device.type == "cpu":
        pool_bytes, remedy = cpu_pool_bytes(), "lower `block_size`"
    else:
        plan = heaviest_step(family, settings, token_budget, max_length)
        profile = profile_gpu(model, plan, settings.block_size)
        pool_bytes = profile.pool_bytes(settings.gpu_memory_utilization, model.encoder is not None)
        sizes = ", ".join(f"{name} {size / 2**30:.1f} GiB" for name, size in vars(profile).items())
        logger.info("GPU memory: %s", sizes)
        remedy = f"raise `gpu_memory_utilization` or lower `max_num_batched_tokens` (GPU memory: {sizes})"
    num_blocks = pool_bytes // bytes_per_block(model.decoder.spec, settings.block_size, model.dtype)
    if num_blocks < 1:
        raise LoadError(f"there is no memory left for the KV pool; {remedy}")
    return num_blocks


def load_step_loop(family: Family, settings: Settings, device_name: str) -> StepLoop:
    spec, block_size = family.decoder_spec(), settings.block_size
    max_length = settings.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise LoadError(f"`max_model_len` is {max_length}, but the model has {spec.max_positions} positions")
    device = open_device(device_name)
    dtype = choose_dtype(settings.dtype, family.config.dtype, device)
    ops = select_ops(spec.op_shapes(device, dtype, block_size))
    if settings.load_format == "dummy":
        model = random_model(family, ops, device, dtype, settings.seed or 0)
    else:
        model = load_model(family, ops, device, dtype)
    pack_weights(model, ops)

    token_budget = settings.max_num_batched_tokens or _DEFAULT_TOKEN_BUDGET[device.type]
    num_blocks = _count_blocks(model, family, settings, token_budget, max_length)
    num_seats = min(settings.max_num_seqs, token_budget, num_blocks)
    limits = SchedulerLimits(
        num_blocks,
        block_size,
        num_seats,
        token_budget,
        settings.enable_prefix_caching,
        settings.enable_chunked_prefill,
        cross_block_size(spec, block_size),
    )
    context_length = min(max_length, limits.max_tokens_with(num_cross_blocks=0))
    if context_length < max_length:
        logger.warning(
            "The KV pool limits a request to %d tokens, of the model's %d", context_length, max_length
        )
    runner = Runner(model, num_blocks, block_size, num_seats, context_length)
    if device.type == "cuda" and ops.capturable and not settings.enforce_eager:
        try:
            runner.capture_graphs(cuda_recorder())
        except Exception as error:
            report_fallback("Capturing CUDA graphs", error, "eager decode steps")
    logger.info(
        "Loaded %s on %s in %s, with KV for %d tokens", settings.model, device, dtype, num_blocks * block_size
    )
    return StepLoop(Scheduler(limits), runner, context_length)
