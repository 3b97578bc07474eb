"""Finds how much memory is left for the KV pool: by a profile run on a GPU, and by a rule on a CPU."""

import math
import os
from dataclasses import dataclass, replace

import torch

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily, served_media
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.ops.interface import MAX_INDEX_SCORES
from despina.engine.request import MediaItem, Prompt, Sampling
from despina.engine.runner.dummy_steps import DummyBatch, dummy_poolings, run_steps
from despina.engine.runner.encoder_cache import ENCODER_CACHE_BYTES
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import SchedulerOutput
from despina.errors import LoadError

_CPU_POOL_BYTES = 4 << 30
_GPU_RESERVE_BYTES = 768 << 20  # CUDA graphs, library workspaces and fragmentation
# An indexer's scores grow with contexts that the profile run lacks. Graphs and other steps each keep theirs.
_INDEX_SCORE_BYTES = 2 * MAX_INDEX_SCORES * torch.int32.itemsize
_MAX_UTILIZATION = 0.98  # of all instances together
MAX_CONTEXT_BYTES = 640 << 20  # what a CUDA context is taken to need, where that cannot be measured
_COSTLIEST_SAMPLING = Sampling(
    temperature=1.0, top_p=0.9, min_p=0.01, repetition_penalty=1.1, num_logprobs=20
)


def cpu_pool_bytes() -> int:
    """Return the default size of a CPU's KV pool, which takes at most a quarter of the machine's memory."""
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(_CPU_POOL_BYTES, machine_bytes // 4)


def gpu_share(utilization: float, num_instances: int) -> float:
    """Return one instance's share of the GPU: `utilization`, as in vLLM, divided if they cannot all fit."""
    if utilization * num_instances <= _MAX_UTILIZATION:
        return utilization
    return utilization / num_instances


def largest_media_prompt(family: MediaFamily, settings: Settings) -> Prompt:
    """Return a prompt that holds just the most expensive item that `settings` allow."""
    largest = family.largest_item(family.default_options(settings))
    key = f"largest {family.modality}".encode()
    placed = PlacedMedia(key, start=0, media=largest)
    return family.assemble(largest.token_ids, [placed])


def dummy_batch(
    family: Family, settings: Settings, token_budget: int, context_length: int, layout: KVLayout | None = None
) -> SchedulerOutput:
    """Build the costliest step: `token_budget` over the most requests, plus prompts that may exceed it."""
    max_num_reqs = min(settings.max_num_seqs, token_budget)
    max_prompt_length = context_length - 1
    share = min(math.ceil(token_budget / max_num_reqs), max_prompt_length)
    prompts = [Prompt([0] * share)] * max_num_reqs
    for part in served_media(family, settings):
        prompt = largest_media_prompt(part, settings)
        token_ids = prompt.token_ids[:max_prompt_length]
        prompt = replace(prompt, token_ids=token_ids, bidirectional_spans=[])
        prompts.append(prompt)
    if family.bidirectional_prompt or not settings.enable_chunked_prefill:
        prompts.append(Prompt([0] * max_prompt_length))
    if layout is None:
        layers = family.decoder_spec().attention_layers
        layout = KVLayout(layers, settings.block_size)
    batch = DummyBatch(layout)
    for prompt in prompts:
        batch.add(prompt, _COSTLIEST_SAMPLING)
    return batch.prefill()


def dummy_pooled_batch(
    model: Model, family: Family, settings: Settings, num_rows: int, context_length: int
) -> SchedulerOutput:
    """Build the costliest step of a model with no KV cache: `num_rows`, in the longest inputs."""
    prompts = []
    for start in range(0, num_rows, context_length):
        length = min(context_length, num_rows - start)
        prompts.append(Prompt([0] * length))
    for part in served_media(family, settings):
        prompts.append(largest_media_prompt(part, settings))
    heads = model.pooler.heads
    poolings = dummy_poolings(model)
    of_each_token = [pooling for pooling in poolings if not heads[pooling.task].modes]
    costliest = (of_each_token or poolings)[0]
    layout = KVLayout.of(model.decoder.spec, settings.block_size, model.kv_dtype)
    batch = DummyBatch(layout)
    for prompt in prompts:
        batch.add(prompt, pooling=costliest)
    return batch.prefill()


def profile_run(
    model: Model, scheduled: SchedulerOutput, block_size: int, runner_type: type[ModelRunner] = ModelRunner
) -> None:
    """Run `scheduled` on the least pool, then a full encoder batch of its media beside a paused batch."""
    longest = max(end for _, _, end in scheduled.chunks)
    num_rows = sum(end - start for _, start, end in scheduled.chunks)
    layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
    runner = runner_type(
        model,
        num_blocks=max(1, layout.scratch_blocks(num_rows)),
        block_size=block_size,
        max_num_reqs=len(scheduled.chunks),
        context_length=longest + 1,
    )
    media = []
    for admission in scheduled.admissions:
        media += admission.request.prompt.all_media
    cache = runner.encoder_cache
    full_batch = []
    if media and model.encoder:
        item = media[0]
        rows_per_item = cache.runner.num_rows(item)
        batch_size = max(1, cache.runner.max_batch_rows // rows_per_item)
        with torch.inference_mode():
            cache.advance(_copies(item, batch_size, b"paused "), budget=0)
        full_batch = [(0, copy) for copy in _copies(item, batch_size, b"")]
    result = run_steps(runner, [scheduled])
    with torch.inference_mode():
        cache.fetch(full_batch, result.failures)
    if result.failures:
        failure = next(iter(result.failures.values()))
        raise LoadError(f"on the largest media item, {failure}")


def _copies(item: MediaItem, count: int, key_prefix: bytes) -> list[MediaItem]:
    """Copy `item` under keys of their own, so that the cache encodes each."""
    keys = [key_prefix + b"%d" % number for number in range(count)]
    return [replace(item, key=key) for key in keys]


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
        rest_of_share = int(utilization * self.total) - self.weights - self.overhead
        room = min(rest_of_share, self.free)
        return room - self.headroom(has_encoder) - _GPU_RESERVE_BYTES

    def summary(self) -> str:
        sizes = [f"{name} {size / 2**30:.1f} GiB" for name, size in vars(self).items()]
        return ", ".join(sizes)

    def headroom(self, has_encoder: bool) -> int:
        """Return the bytes that steps need beside the weights and the KV pool."""
        if has_encoder:
            return self.activations + ENCODER_CACHE_BYTES
        return self.activations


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
    context = min(used_at_start, MAX_CONTEXT_BYTES)
    added_by_the_load = max(0, used_outside_torch() - used_at_start)
    activations = peak - weights
    if any(layer.has_indexer for layer in model.decoder.spec.attention_layers):
        activations += _INDEX_SCORE_BYTES
    return GpuProfile(total, free, weights, activations, overhead=context + added_by_the_load)
