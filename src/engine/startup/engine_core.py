"""Assembles an engine core: its ranks, its runner, its scheduler and its speculator."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from despina.engine.config.settings import Settings
from despina.engine.executor.core import EngineCore
from despina.engine.executor.messages import Load
from despina.engine.layers.spec import Shard
from despina.engine.models.family import Family
from despina.engine.models.registry import load_family
from despina.engine.ops.slow_paths import PathRecord, note_fast_path, recording_draft_paths, recording_paths
from despina.engine.parallel.group import host_group
from despina.engine.scheduler.scheduler import Scheduler
from despina.engine.startup.connectors import open_connectors
from despina.engine.startup.device import open_device
from despina.engine.startup.draft_loading import load_draft
from despina.engine.startup.encoder_settings import check_cache_settings
from despina.engine.startup.gpu_turn import gpu_load_lock
from despina.engine.startup.loading import load_runner
from despina.engine.startup.speculation import build_speculator

logger = logging.getLogger(__name__)


def load_requested_core(load: Load, on_rank_loss: Callable[[str], None]) -> EngineCore:
    """Load the engine core that a frontend's `Load` message asks for."""
    return load_engine_core(
        load_family(load.checkpoint),
        load.settings,
        load.device,
        load.adapters,
        num_instances=load.num_instances,
        on_rank_loss=on_rank_loss,
        num_blocks=load.num_blocks,
    )


def load_engine_core(
    family: Family,
    settings: Settings,
    device_name: str,
    adapters: Mapping[str, str] | None = None,
    *,
    num_instances: int = 1,
    on_rank_loss: Callable[[str], None] = print,
    num_blocks: int | None = None,
) -> EngineCore:
    """Load a model, and log and count which fast paths it got.

    `adapters` has each LoRA adapter's folder, by name. `num_blocks` fixes the KV pool's size, for a restart.
    """
    check_cache_settings(family, settings)
    folders = dict(adapters or {})
    paths = PathRecord()
    with recording_paths(paths):
        device = open_device(device_name)
        with _turn_for_both_models(settings, device):
            with recording_draft_paths():
                draft = load_draft(family, settings, device)
            if settings.tensor_parallel_size > 1:
                # If the model cannot be sharded, this raises before any rank starts.
                family.decoder_spec().sharded(Shard(0, settings.tensor_parallel_size))
                host_group(settings, folders, device, on_rank_loss, num_blocks)
            runner, limits = load_runner(
                family,
                settings,
                device,
                folders,
                num_instances,
                num_blocks=num_blocks,
                draft=draft.layout if draft else None,
            )
            connectors = open_connectors(family.checkpoint, settings, runner, num_instances)
            core = EngineCore(
                scheduler=Scheduler(limits, runner.encoder_cache.cost, connectors),
                runner=runner,
                context_length=runner.context_length,
                overlaps=device.type == "cuda",
                max_step_seconds=settings.step_seconds(device.type),
            )
            with recording_draft_paths():
                core.speculator = build_speculator(settings, draft, runner, limits, core.run_dummy_steps)
        if core.overlaps:
            note_fast_path("overlapped steps")
    core.num_fallbacks = paths.num_slow_paths
    logger.info("%s", paths.summary())
    return core


def _turn_for_both_models(settings: Settings, device: torch.device) -> AbstractContextManager[None]:
    """Hold the GPU's lock over the whole load, if there may be a draft model.

    Other loads onto the GPU must wait for the draft's weights and KV too. Ranks all load at the same time, so
    they cannot take turns.
    """
    takes_turns = device.type == "cuda" and settings.tensor_parallel_size == 1
    if settings.speculation and takes_turns:
        return gpu_load_lock(device)
    return nullcontext()
