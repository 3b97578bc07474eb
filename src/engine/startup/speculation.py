"""Builds the speculator that `speculative_config` asks for. A draft model lives on rank 0, unsharded."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings, parse_settings
from despina.engine.config.speculative import SpeculativeConfig
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.kv_cache.spec import keeps_only_text
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.registry import load_family
from despina.engine.models.weight_files import WeightFiles
from despina.engine.runner.dummy_steps import run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.spec_decode.device_lookup import DeviceLookup
from despina.engine.spec_decode.draft_model import DraftModel
from despina.engine.spec_decode.draft_runner import DraftRunner
from despina.engine.spec_decode.lookup import GrammarProposer, NgramProposer, PredictionProposer
from despina.engine.spec_decode.mtp_drafter import MtpDrafter
from despina.engine.spec_decode.mtp_layer import MtpDecoder
from despina.engine.spec_decode.proposer import Drafter, Proposer
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import measure_step_cost
from despina.engine.startup.capture import set_up_graphs
from despina.engine.startup.limits import max_speculative_rows
from despina.engine.startup.reports import report_fusions
from despina.engine.startup.warm_up import warm_up
from despina.engine.startup.weights import load_weights
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_TOKEN_BUDGET = {"cpu": 512, "cuda": 2048}  # that a draft reads in one step
_NO_MEDIA = {"image": 0, "audio": 0}


@dataclass(frozen=True)
class Draft:
    """A draft model or an MTP layer. It loads first, so that the target's KV pool leaves it room."""

    model: Model
    settings: Settings

    @property
    def layout(self) -> KVLayout:
        return KVLayout.of(self.model.decoder.spec, self.settings.block_size, self.model.kv_dtype)


def _check_vocabulary(target: Family, draft: Family) -> None:
    """Compare the tokenizers. The models' numbers of rows may differ, by padding."""
    ours, theirs = (one.load_tokenizer().get_vocab() for one in (target, draft))
    if ours != theirs:
        token = min(token for token, _ in ours.items() ^ theirs.items())
        raise LoadError(
            f"its vocabulary of {len(theirs)} tokens differs from the model's of {len(ours)}: "
            f"the id of {token!r} is {theirs.get(token)} in the draft and {ours.get(token)} in the model"
        )


def _load_draft_model(
    target: Family, settings: Settings, config: SpeculativeConfig, device: torch.device
) -> Draft:
    shared = {name: getattr(settings, name) for name in ("dtype", "download_dir", "block_size", "seed")}
    own = {name: getattr(config, name) for name in ("model", "revision", "quantization")}
    is_dummy = {"load_format": "dummy"} if settings.load_format == "dummy" else {}
    settings = parse_settings(
        shared | own | is_dummy | {"limit_mm_per_prompt": _NO_MEDIA, "task": "generate"}
    )
    family = load_family(Checkpoint.open(settings))
    if not keeps_only_text(family.decoder_spec().attention_layers) or family.bidirectional_prompt:
        raise LoadError("it needs media of its own, and a draft reads only text")
    _check_vocabulary(target, family)
    if not (model := load_weights(family, settings, device, family.decoder_spec())).can_generate:
        raise LoadError("it was saved without its `lm_head`")
    model.encoder = None
    if device.type == "cuda":
        warm_up(model, family, settings, family.decoder_spec().max_positions)
    return Draft(model, settings)


def _load_mtp(target: Family, settings: Settings, device: torch.device) -> Draft:
    from despina.engine.spec_decode.mtp_family import (
        MtpFamily,  # transformers' model code takes seconds to import
    )

    family = MtpFamily(target)
    size = family.config.hidden_size
    weights = dict[str, Any]()
    shapes = {"enorm": (size,), "hnorm": (size,), "eh_proj": (size, 2 * size)}
    if settings.load_format == "dummy":
        weights = {name: torch.full(shape, 1 / size) for name, shape in shapes.items()}
    else:
        for name, weight in WeightFiles(family, family.input_view).weights(device):
            weights[name.removesuffix(".weight")] = (
                weight if isinstance(weight, Tensor) else weight.dequantize(torch.float32)
            )
    if wrong := [
        name for name, shape in shapes.items() if name not in weights or weights[name].shape != shape
    ]:
        raise LoadError(
            f"{target.checkpoint.name} has no MTP layer: its `{wrong[0]}` is missing or misshapen"
        )
    model = load_weights(family, settings, device, family.decoder_spec())
    weights = {name: weights[name].to(device).float() + family.norm_offset for name in ("enorm", "hnorm")} | {
        "eh_proj": weights["eh_proj"].to(model.like)
    }
    block: Any = model.decoder
    if settings.tensor_parallel_size == 1:  # it will share the target's
        block.model.set_output_embeddings(torch.nn.Identity())
        block.model.set_input_embeddings(torch.nn.Identity())
    decoder = MtpDecoder(block, weights, family.config.rms_norm_eps, _TOKEN_BUDGET[device.type])
    return Draft(Model(decoder, None, model.ops, model.like), settings)


def load_draft(target: Family, settings: Settings, device: torch.device) -> Draft | None:
    config = settings.speculation
    if config is None or config.method == "ngram":
        return None
    if config.method == "mtp":
        return _load_mtp(target, settings, device)
    try:
        return _load_draft_model(target, settings, config, device)
    except LoadError as error:
        raise LoadError(f"the draft model {config.model} cannot be used: {error}") from error


def _build_drafter(
    draft: Draft, config: SpeculativeConfig, settings: Settings, target: ModelRunner, limits: SchedulerLimits
) -> DraftModel:
    """Give `draft` a runner, with KV for as many tokens as `target` has."""
    model = draft.model
    layout = draft.layout
    decoder = draft.model.decoder
    if isinstance(decoder, MtpDecoder) and settings.tensor_parallel_size == 1:
        decoder.share_vocabulary(target.model.decoder)
    num_blocks = max(
        1, int(limits.num_blocks * layout.blocks_per_token / target.pool.layout.blocks_per_token)
    )
    own = replace(
        limits, num_blocks=num_blocks, kv_groups=layout.groups, token_budget=_TOKEN_BUDGET[model.device.type]
    )
    length = min(target.context_length, decoder.spec.max_positions, config.max_model_len or 2**62)
    max_rows = max_speculative_rows(limits, model.device)
    runner = DraftRunner(
        model,
        num_blocks,
        limits.block_size,
        limits.max_num_reqs,
        max(2, length),
        max_speculative_rows=max_rows,
    )
    report_fusions(model)
    set_up_graphs(runner, settings.enforce_eager or bool(config.enforce_eager))
    kind = MtpDrafter if isinstance(decoder, MtpDecoder) else DraftModel
    return kind(runner, own, measure_step_cost(runner, partial(run_steps, runner), max_rows))


def build_speculator(
    settings: Settings,
    draft: Draft | None,
    runner: ModelRunner,
    limits: SchedulerLimits,
    execute: Callable[[list[SchedulerOutput]], object],
) -> Speculator | None:
    """Measure what steps cost on the idle `runner`, through `execute`, and build the proposers."""
    if (config := settings.speculation) is None or not runner.model.can_generate:
        return None
    # The draft comes first: from the first step on, the other ranks expect one within `max_step_seconds`.
    drafter: Drafter | None = _build_drafter(draft, config, settings, runner, limits) if draft else None
    runner.reserve_headroom()  # a graph's capture releases it
    cost = measure_step_cost(runner, execute, max_speculative_rows(limits, runner.model.device))
    proposers: list[Proposer] = [GrammarProposer(), PredictionProposer()]
    if config.method == "ngram":
        min_size = config.prompt_lookup_min
        max_size = config.prompt_lookup_max
        proposers.append(NgramProposer(min_size, max_size))
        drafter = DeviceLookup(runner.request_table, runner.model.device, min_size, max_size)
    count = min(config.num_speculative_tokens, len(cost.seconds) - 2)
    message = "Speculating by %s; a step that checks %d tokens takes %.2f times a decode step"
    logger.info(message, config.method, count, cost.seconds[1 + count] / cost.seconds[1])
    vocab_size = runner.model.decoder.spec.vocab_size
    return Speculator(count, cost, proposers, drafter, vocab_size, not runner.can_roll_back)
