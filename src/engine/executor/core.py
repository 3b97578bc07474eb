"""The engine core: the scheduler and the model runner for one model on one device."""

import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.executor.messages import Stats
from despina.engine.layers.spec import Shard
from despina.engine.models.family import Family
from despina.engine.ops.slow_paths import PathRecord, note_fast_path, recording_draft_paths, recording_paths
from despina.engine.parallel.commands import CommandRunner
from despina.engine.parallel.group import host_group
from despina.engine.parallel.rank_runner import broadcast_step
from despina.engine.request import EngineCoreOutputs
from despina.engine.runner.commands import Command
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.startup.device import open_device
from despina.engine.startup.loading import gpu_load_lock, load_runner
from despina.engine.startup.speculation import build_speculator, load_draft
from despina.errors import LoadError

logger = logging.getLogger(__name__)

IDLE_STEP_SECONDS = 1.0  # an empty step shows that the other ranks are still there


@dataclass
class EngineCore:
    scheduler: Scheduler
    runner: ModelRunner
    context_length: int  # the longest request, prompt and output, that the model and the KV pool hold
    overlaps: bool = False  # schedule a step while the previous one runs; outputs then come one call late
    max_step_seconds: float = math.inf
    num_fallbacks: int = 0  # slow paths that serve in place of fast ones
    speculator: Speculator | None = None
    _in_flight: SchedulerOutput = field(default_factory=SchedulerOutput)

    @property
    def leads_ranks(self) -> bool:
        return self.runner.model.shard.num_ranks > 1

    def step(self) -> EngineCoreOutputs:
        scheduler = self.scheduler
        runner = self.runner
        speculator = self.speculator
        scheduled = scheduler.schedule()
        drafts = self._add_proposals(speculator, scheduled) if speculator else None
        if self.leads_ranks:
            broadcast_step(scheduled)
        if self.overlaps:
            previous = self._in_flight
            self._in_flight = scheduled
            outputs = scheduler.update(previous, runner.launch(scheduled, drafts))
            if speculator and scheduled.proposals:
                checked = runner.request_table.proposals
                speculator.note_drafts(scheduled, checked, scheduler.running)
                scheduler.confirm_proposals(scheduled, checked)
        else:
            outputs = scheduler.update(scheduled, runner.execute(scheduled))
        if unsampled := runner.sampler.take_unsampled():
            scheduler.rewind(unsampled)
        if speculator and speculator.drafter and (states := runner.hidden_states):
            runner.hidden_states = None
            speculator.drafter.observe(scheduler.running, states)
        return outputs

    def _add_proposals(self, speculator: Speculator, scheduled: SchedulerOutput) -> Tensor | None:
        """Lengthen `scheduled` by proposals. Return the drafted tokens, if only the device knows them."""
        running = self.scheduler.running
        samples = self.runner.samples
        speculator.free(scheduled.freed_indices)
        if not (self._in_flight.chunks and samples):
            self.scheduler.add_proposals(scheduled, speculator.propose(scheduled, running))
            return None
        ahead = speculator.propose_ahead(scheduled, running, samples)
        self.scheduler.add_proposals(scheduled, ahead.proposals)
        scheduled.premises = ahead.premises
        return ahead.drafts

    def execute(self, steps: list[SchedulerOutput]) -> None:
        """Run steps that the scheduler did not make, on every rank. One with proposals must come alone."""
        for scheduled in steps:
            if self.leads_ranks:
                broadcast_step(scheduled)
            self.runner.launch(scheduled)
        self.runner.collect()

    @cached_property
    def commands(self) -> CommandRunner:
        return CommandRunner(self.runner)

    def apply_command(self) -> None:
        """Apply the oldest command that `commands` has prepared, on every rank and in the scheduler."""
        self.commands.apply()
        if adapters := self.runner.adapters:
            limits = self.scheduler.limits
            self.scheduler.limits = replace(limits, encoder_adapters=frozenset(adapters.variants))

    def carry_out(self, command: Command) -> None:
        """Prepare and apply `command`, while no request is being served."""
        preparation = self.commands.prepare(command)
        while not wait([preparation], IDLE_STEP_SECONDS).done:
            self.execute([SchedulerOutput()])
        if refusal := preparation.result():
            raise LoadError(refusal)
        self.apply_command()

    def stats(self) -> Stats:
        """Return the current gauges and counters. Any thread may call this."""
        scheduler = self.scheduler
        encoder_cache = self.runner.encoder_cache
        return Stats(
            scheduler.num_running,
            scheduler.num_waiting,
            1 - scheduler.pool.num_free / scheduler.pool.num_blocks,
            scheduler.counts.num_preemptions,
            encoder_cache.num_hits,
            encoder_cache.seconds,
            self.num_fallbacks,
            scheduler.counts.num_drafts,
            scheduler.counts.num_draft_tokens,
            scheduler.counts.num_accepted_tokens,
        )


def load_engine_core(
    family: Family,
    settings: Settings,
    device_name: str,
    adapters: Mapping[str, str] | None = None,
    num_instances: int = 1,
    on_rank_loss: Callable[[str], None] = print,
    num_blocks: int | None = None,
) -> EngineCore:
    """Load a model, and log and count which fast paths it got."""
    paths = PathRecord()
    with recording_paths(paths):
        device = open_device(device_name)
        core = _load(family, settings, device, dict(adapters or {}), num_instances, on_rank_loss, num_blocks)
        if core.overlaps:
            note_fast_path("overlapped steps")
    core.num_fallbacks = paths.num_slow_paths
    logger.info("%s", paths.summary())
    return core


def _load(
    family: Family,
    settings: Settings,
    device: torch.device,
    folders: dict[str, str],
    num_instances: int,
    on_rank_loss: Callable[[str], None],
    num_blocks: int | None,
) -> EngineCore:
    # A draft's weights and KV are part of the load that others wait for.
    takes_turn = settings.speculation and device.type == "cuda" and settings.tensor_parallel_size == 1
    with gpu_load_lock(device) if takes_turn else nullcontext():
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
        max_step_seconds = settings.step_seconds(device.type)
        scheduler = Scheduler(limits, runner.encoder_cache.cost)
        overlaps = device.type == "cuda"
        core = EngineCore(scheduler, runner, runner.context_length, overlaps, max_step_seconds)
        with recording_draft_paths():
            core.speculator = build_speculator(settings, draft, runner, limits, core.execute)
    return core
