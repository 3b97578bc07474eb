"""Builds the speculator that `speculative_config` asks for, or the default one."""

import logging
from dataclasses import replace
from functools import partial

from despina.engine.config.settings import Settings
from despina.engine.config.speculative import SpeculativeConfig
from despina.engine.runner.dummy_steps import run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.spec_decode.device_lookup import DeviceLookup
from despina.engine.spec_decode.draft_model import DraftModel
from despina.engine.spec_decode.draft_runner import DraftRunner
from despina.engine.spec_decode.learned_cost import LearnedCost
from despina.engine.spec_decode.lookup import GrammarProposer, NgramProposer, PredictionProposer
from despina.engine.spec_decode.mtp_drafter import MtpDrafter
from despina.engine.spec_decode.mtp_layer import MtpDecoder
from despina.engine.spec_decode.proposer import Drafter, Proposer
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import RunSteps, measure_step_cost
from despina.engine.startup.capture import set_up_graphs
from despina.engine.startup.draft_loading import DRAFT_TOKEN_BUDGET, Draft
from despina.engine.startup.limits import max_speculative_rows, speculates_by_default, speculative_rows
from despina.engine.startup.reports import report_fusions

logger = logging.getLogger(__name__)

_OFF = '{"num_speculative_tokens": 0}'


def build_speculator(
    settings: Settings,
    draft: Draft | None,
    runner: ModelRunner,
    limits: SchedulerLimits,
    run_on_ranks: RunSteps,
) -> Speculator | None:
    """Measure what steps cost on the idle `runner`, through `run_on_ranks`, and build the proposers."""
    config = settings.speculation
    model = runner.model
    if speculates_by_default(settings, model):
        return _default_speculator(runner, speculative_rows(settings, model, limits))
    if config is None or not model.can_generate:
        return None
    # The draft comes first: from the first step on, the other ranks expect one within `max_step_seconds`.
    drafter: Drafter | None = None
    if draft:
        drafter = _build_drafter(draft, config, settings, runner, limits)
    runner.reserve_headroom()  # a graph's capture releases it
    max_rows = max_speculative_rows(limits, model.device)
    cost = measure_step_cost(runner, run_on_ranks, max_rows)

    proposers: list[Proposer] = [GrammarProposer(), PredictionProposer()]
    if config.method == "ngram":
        min_size = config.prompt_lookup_min
        max_size = config.prompt_lookup_max
        proposers.append(NgramProposer(min_size, max_size))
        drafter = DeviceLookup(runner.request_table, model.device, min_size, max_size)

    max_tokens = min(config.num_speculative_tokens, max_rows - 1)
    relative_cost = cost.seconds[1 + max_tokens] / cost.seconds[1]
    message = "Speculating by %s; a step that checks %d tokens takes %.2f times a decode step"
    logger.info(message, config.method, max_tokens, relative_cost)
    return Speculator(
        max_tokens=max_tokens,
        cost=cost,
        proposers=proposers,
        drafter=drafter,
        vocab_size=model.decoder.spec.vocab_size,
        can_roll_back=runner.can_roll_back,
    )


def _default_speculator(runner: ModelRunner, max_rows: int) -> Speculator:
    """Build the proposers that need no model. This runs no step, and takes no memory."""
    config = SpeculativeConfig()
    ngrams = NgramProposer(config.prompt_lookup_min, config.prompt_lookup_max)
    logger.info('Speculating by ngram, the default; to turn it off, set "speculative_config": %s', _OFF)
    return Speculator(
        max_tokens=config.num_speculative_tokens,
        cost=LearnedCost(max_rows),
        proposers=[GrammarProposer(), PredictionProposer(), ngrams],
        drafter=None,
        vocab_size=runner.model.decoder.spec.vocab_size,
        can_roll_back=runner.can_roll_back,
    )


def _build_drafter(
    draft: Draft, config: SpeculativeConfig, settings: Settings, target: ModelRunner, limits: SchedulerLimits
) -> DraftModel:
    """Give `draft` a runner, with KV for as many tokens as `target` has."""
    model = draft.model
    decoder = model.decoder
    if isinstance(decoder, MtpDecoder) and settings.tensor_parallel_size == 1:
        decoder.share_vocabulary(target.model.decoder)

    layout = draft.layout
    num_blocks = limits.num_blocks * layout.blocks_per_token / target.pool.layout.blocks_per_token
    own_limits = replace(
        limits,
        num_blocks=max(1, int(num_blocks)),
        kv_groups=layout.groups,
        token_budget=DRAFT_TOKEN_BUDGET[model.device.type],
        reports_block_events=False,  # no one would take them from the draft's pool
    )
    context_length = min(target.context_length, decoder.spec.max_positions)
    if config.max_model_len:
        context_length = min(context_length, config.max_model_len)
    max_rows = max_speculative_rows(limits, model.device)
    runner = DraftRunner(
        model,
        num_blocks=own_limits.num_blocks,
        block_size=limits.block_size,
        max_num_reqs=limits.max_num_reqs,
        context_length=max(2, context_length),
        max_speculative_rows=max_rows,
    )
    report_fusions(model)
    set_up_graphs(runner, settings.enforce_eager or bool(config.enforce_eager))

    cost = measure_step_cost(runner, partial(run_steps, runner), max_rows)
    if isinstance(decoder, MtpDecoder):
        return MtpDrafter(runner, own_limits, cost)
    return DraftModel(runner, own_limits, cost)
