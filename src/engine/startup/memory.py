"""Sizes the KV pool: from a profile run on a GPU, and from the machine's memory on a CPU."""

import os
from dataclasses import dataclass, replace

import torch

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily, served_media
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.request import Prompt, Sampling
from despina.engine.runner.dummy_steps import DummyBatch, run_steps
from despina.engine.runner.encoder_cache import ENCODER_CACHE_BYTES
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import SchedulerOutput
from despina.errors import LoadError

_CPU_POOL_BYTES = 4 << 30
_GPU_RESERVE_BYTES = 768 << 20  # CUDA graphs, library workspaces and fragmentation
MAX_CONTEXT_BYTES = 640 << 20  # what a CUDA context is taken to need, where that cannot be measured
_COSTLIEST_SAMPLING = Sampling(
    temperature=1.0, top_p=0.9, min_p=0.01, repetition_penalty=1.1, num_logprobs=20
)


def cpu_pool_bytes() -> int:
    return min(_CPU_POOL_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


def gpu_share(utilization: float, num_instances: int) -> float:
    """Return one instance's share of the GPU: `utilization`, as in vLLM, divided if they cannot all fit."""
    return utilization if utilization * num_instances <= 0.98 else utilization / num_instances


def largest_media_prompt(family: MediaFamily, settings: Settings) -> Prompt:
    largest = family.largest_item(family.default_options(settings))
    return family.assemble(
        largest.token_ids, [PlacedMedia(f"largest {family.modality}".encode(), 0, largest)]
    )


def dummy_batch(
    family: Family, settings: Settings, token_budget: int, context_length: int, layout: KVLayout | None = None
) -> SchedulerOutput:
    """Build the costliest step: `token_budget` over the most requests, plus prompts that may exceed it."""
    max_num_reqs = min(settings.max_num_seqs, token_budget)
    share = min(-(-token_budget // max_num_reqs), context_length - 1)
    prompts = [Prompt([0] * share)] * max_num_reqs
    for part in served_media(family, settings):
        prompt = largest_media_prompt(part, settings)
        token_ids = prompt.token_ids[: context_length - 1]
        prompts.append(replace(prompt, token_ids=token_ids, bidirectional_spans=[]))
    if family.bidirectional_prompt or not settings.enable_chunked_prefill:
        prompts.append(Prompt([0] * (context_length - 1)))
    layout = layout or KVLayout(family.decoder_spec().attention_layers, settings.block_size)
    batch = DummyBatch(layout)
    for prompt in prompts:
        batch.add(prompt, _COSTLIEST_SAMPLING)
    return batch.prefill()


def profile_run(
    model: Model, scheduled: SchedulerOutput, block_size: int, runner_type: type[ModelRunner] = ModelRunner
) -> None:
    """Run `scheduled` on a one-block pool, then a full encoder batch of its media beside a paused batch."""
    longest = max(end for _, _, end in scheduled.chunks)
    runner = runner_type(model, 1, block_size, len(scheduled.chunks), longest + 1)
    media = [item for admission in scheduled.admissions for item in admission.request.prompt.all_media]
    batch = []
    cache = runner.encoder_cache
    for item in media[:1] if model.encoder else ():
        count = max(1, cache.runner.max_batch_rows // cache.runner.num_rows(item))
        with torch.inference_mode():
            cache.advance([replace(item, key=b"paused %d" % n) for n in range(count)], budget=0)
        batch = [(0, replace(item, key=b"%d" % n)) for n in range(count)]
    result = run_steps(runner, [scheduled])
    with torch.inference_mode():
        cache.fetch(batch, result.failures)
    if result.failures:
        raise LoadError(f"on the largest media item, {next(iter(result.failures.values()))}")


@dataclass(frozen=True)
class GpuProfile:
    """The GPU's memory use in a profile run, in bytes."""

    total: int
    free: int  # with the weights loaded
    weights: int
    activations: int  # the peak of the profile run
    overhead: int = 0  # ours, outside torch's allocator: the CUDA context, kernels and NCCL's buffers

    def pool_bytes(self, utilization: float, has_encoder: bool) -> int:
        """Return the bytes left for the KV pool, of the `utilization` share or of free memory if less."""
        room = min(int(utilization * self.total) - self.weights - self.overhead, self.free)
        return room - self.headroom(has_encoder) - _GPU_RESERVE_BYTES

    def summary(self) -> str:
        sizes = [f"{name} {size / 2**30:.1f} GiB" for name, size in vars(self).items()]
        return ", ".join(sizes)

    def headroom(self, has_encoder: bool) -> int:
        return self.activations + (ENCODER_CACHE_BYTES if has_encoder else 0)


def used_outside_torch() -> int:
    """Count the bytes of the GPU that anyone holds, less those in this process's allocator."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def profile_gpu(
    model: Model,
    scheduled: SchedulerOutput,
    block_size: int,
    used_at_start: int,
    runner_type: type[ModelRunner] = ModelRunner,
) -> GpuProfile:
    """Measure the GPU's memory in a profile run of `scheduled`.

    `used_at_start` is what `used_outside_torch` gave before the load: our context, and other processes.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        profile_run(model, scheduled, block_size, runner_type)
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "the profile run does not fit the GPU beside the weights; "
            "lower `max_num_batched_tokens`, `max_num_seqs` or `max_model_len`"
        ) from error
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    weights = torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    overhead = min(used_at_start, MAX_CONTEXT_BYTES) + max(0, used_outside_torch() - used_at_start)
    return GpuProfile(total, free, weights, peak - weights, overhead)
