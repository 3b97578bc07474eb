"""Runs each kind of step once, so that no kernel compiles while requests wait."""

from dataclasses import replace

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.media_family import PlacedMedia, served_media
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.output import Admission, SchedulerOutput
from despina.errors import LoadError

_PROMPT_LENGTH = 40
# Greedy; drawn from the head's own logits; drawn from float32 ones, after penalties and logprobs.
_SAMPLINGS = (Sampling(), Sampling(1.0, top_p=0.9), Sampling(1.0, repetition_penalty=1.1, num_logprobs=1))


def admit_to_block_zero(
    scheduled: SchedulerOutput, prompt: Prompt, sampling: Sampling, layout: KVLayout
) -> None:
    """Add all of `prompt` to `scheduled` in block 0. The results are garbage, but one block is enough."""
    req_index = len(scheduled.chunks)
    lengths = [group.num_blocks(len(prompt.token_ids), prompt.num_cross_keys) for group in layout.groups]
    tables = [[0] * length for length in lengths]
    request = Request(req_index, prompt, 1, sampling)
    scheduled.admissions.append(Admission(req_index, request, [], tables))
    scheduled.chunks.append((req_index, 0, len(prompt.token_ids)))


def warm_up(
    model: Model,
    family: Family,
    settings: Settings,
    max_length: int,
    runner_type: type[ModelRunner] = ModelRunner,
) -> None:
    """Run a few small steps to compile the kernels. The ops' self-test has compiled those for attention."""
    prompts = [Prompt([0]), Prompt([0] * min(_PROMPT_LENGTH, max_length - 1))]
    for part in served_media(family, settings):
        item = part.small_item(part.default_options(settings))
        prompt = part.assemble(item.token_ids, [PlacedMedia(part.modality.encode(), 0, item)])
        prompts.append(replace(prompt, token_ids=prompt.token_ids[: max_length - 1], bidirectional_spans=[]))
    longest = max(len(prompt.token_ids) for prompt in prompts)
    runner = runner_type(model, 1, settings.block_size, len(prompts), longest + 1)
    for sampling in _SAMPLINGS:
        scheduled = SchedulerOutput()
        for prompt in prompts:
            admit_to_block_zero(scheduled, prompt, sampling, runner.pool.layout)
        if failures := runner.execute(scheduled).failures:
            raise LoadError(f"in the warm-up, {next(iter(failures.values()))}")
