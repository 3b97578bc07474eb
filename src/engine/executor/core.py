"""The engine core: the scheduler and the model runner for one model on one device."""

import math
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from despina.engine.executor.messages import Stats
from despina.engine.executor.speculation import Speculator
from despina.engine.parallel.commands import CommandRunner
from despina.engine.parallel.rank_runner import broadcast_step
from despina.engine.request import EngineCoreOutputs
from despina.engine.runner.commands import Command
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.samples import Samples
from despina.engine.runner.step import Step, StepResult
from despina.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from despina.engine.scheduler.scheduler import Scheduler
from despina.errors import LoadError

IDLE_STEP_SECONDS = 1.0  # an empty step shows that the other ranks are still there


class _InFlight(NamedTuple):
    """A step that has been launched, and whose output the scheduler has yet to see."""

    scheduled: SchedulerOutput
    collect: Callable[[], ModelRunnerOutput] = ModelRunnerOutput
    samples: Samples | None = None


@dataclass
class EngineCore:
    """Schedules steps, has the runner of every rank run them, and gives the scheduler their results."""

    scheduler: Scheduler
    runner: ModelRunner
    context_length: int  # the longest request, prompt and output, that the model and the KV pool hold
    overlaps: bool = False  # schedule a step while the previous one runs; outputs then come one call late
    max_step_seconds: float = math.inf
    num_fallbacks: int = 0  # slow paths that serve in place of fast ones
    speculator: Speculator | None = None

    def __post_init__(self) -> None:
        self._in_flight = _InFlight(SchedulerOutput())

    @property
    def leads_ranks(self) -> bool:
        return self.runner.model.shard.num_ranks > 1

    def step(self) -> EngineCoreOutputs:
        """Run one step. Return its outputs, or those of the step before if steps overlap."""
        scheduler = self.scheduler
        speculator = self.speculator
        scheduled = scheduler.schedule()
        if speculator:
            drafts = self._add_proposals(speculator, scheduled)
            step = Step(scheduled, drafts, speculator.needs_hidden_states)
        else:
            step = Step(scheduled)
        scheduled.copy_jobs = scheduler.loads.take_jobs()
        result = self._launch(step)
        if result.ended_jobs:
            scheduler.end_jobs(result.ended_jobs)

        if self.overlaps:
            previous = self._in_flight
            self._in_flight = _InFlight(scheduled, result.collect, result.samples)
            outputs = scheduler.update(previous.scheduled, previous.collect())
            if speculator and result.samples and scheduled.proposals:
                checked = result.samples.proposals
                speculator.note_drafts(scheduled, checked, scheduler.running)
                scheduler.confirm_proposals(scheduled, checked)
        else:
            outputs = scheduler.update(scheduled, result.collect())

        if result.unsampled:
            scheduler.rewind(list(result.unsampled))
        if speculator and result.hidden_states:
            speculator.observe(scheduler.running, result.hidden_states)
        return outputs

    def _launch(self, step: Step) -> StepResult:
        if self.leads_ranks:
            broadcast_step(step.scheduled)
        return self.runner.launch(step)

    def _add_proposals(self, speculator: Speculator, scheduled: SchedulerOutput) -> Tensor | None:
        """Lengthen `scheduled` by proposals. Return the drafted tokens, if only the device knows them."""
        running = self.scheduler.running
        in_flight = self._in_flight.samples
        speculator.free(scheduled.freed_indices)
        if in_flight is None:
            proposals = speculator.propose(scheduled, running)
            self.scheduler.add_proposals(scheduled, proposals)
            return None
        ahead = speculator.propose_ahead(scheduled, running, in_flight)
        self.scheduler.add_proposals(scheduled, ahead.proposals)
        scheduled.premises = ahead.premises
        return ahead.drafts

    def run_dummy_steps(self, steps: list[SchedulerOutput]) -> None:
        """Run steps that the scheduler did not make, overlapped and on every rank.

        A step with proposals must come alone.
        """
        result = StepResult()
        for scheduled in steps:
            result = self._launch(Step(scheduled))
        result.collect()

    @cached_property
    def commands(self) -> CommandRunner:
        return CommandRunner(self.runner)

    def apply_command(self) -> None:
        """Apply the oldest command that `commands` has prepared, on every rank and in the scheduler."""
        self.commands.apply()
        adapters = self.runner.adapters
        if adapters:
            self.scheduler.limits = replace(
                self.scheduler.limits,
                encoder_adapters=frozenset(adapters.variants),
                adapter_identities=dict(adapters.identities),
            )

    def carry_out(self, command: Command) -> None:
        """Prepare and apply `command`, while no request is being served."""
        preparation = self.commands.prepare(command)
        while not wait([preparation], IDLE_STEP_SECONDS).done:
            self.run_dummy_steps([SchedulerOutput()])
        refusal = preparation.result()
        if refusal:
            raise LoadError(refusal)
        self.apply_command()

    def stats(self) -> Stats:
        """Return the current gauges and counters. Any thread may call this."""
        scheduler = self.scheduler
        counts = scheduler.counts
        encoder_cache = self.runner.encoder_cache
        return Stats(
            taken_time=time.monotonic(),
            num_running=scheduler.num_running,
            num_waiting=scheduler.num_waiting,
            kv_usage=scheduler.pool.usage,
            num_preemptions=counts.num_preemptions,
            num_encoder_hits=encoder_cache.num_hits,
            encoder_seconds=encoder_cache.seconds,
            num_fallbacks=self.num_fallbacks,
            num_drafts=counts.num_drafts,
            num_draft_tokens=counts.num_draft_tokens,
            num_accepted_tokens=counts.num_accepted_tokens,
            num_external_queries=counts.num_external_queries,
            num_external_hits=counts.num_external_hits,
            num_failed_loads=counts.num_failed_loads,
            num_offloaded_bytes=counts.num_offloaded_bytes,
            num_reloaded_bytes=counts.num_reloaded_bytes,
            num_offers=counts.num_offers,
            num_ended_offers=counts.num_ended_offers,
            num_expired_offers=counts.num_expired_offers,
        )
