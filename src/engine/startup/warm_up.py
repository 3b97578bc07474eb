"""Runs each kind of step once, so that no kernel compiles while requests wait."""

from dataclasses import replace

from despina.engine.config.settings import Settings
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.media_family import served_media
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.request import Prompt, Sampling
from despina.engine.runner.dummy_steps import DummyBatch, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import LoadError

_PROMPT_LENGTH = 40
# Greedy; drawn from the head's own logits; drawn from float32 ones, after penalties and logprobs.
_SAMPLINGS = (Sampling(), Sampling(1.0, top_p=0.9), Sampling(1.0, repetition_penalty=1.1, num_logprobs=1))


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
        batch = DummyBatch(runner.pool.layout)
        for prompt in prompts:
            batch.add(prompt, sampling)
        output = run_steps(runner, [batch.prefill()])
        if output.failures:
            first_failure = next(iter(output.failures.values()))
            raise LoadError(f"in the warm-up, {first_failure}")
