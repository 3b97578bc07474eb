"""Runs each kind of step once, so that no kernel compiles while requests wait."""

from dataclasses import replace

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.family import Family
from despina.engine.models.media_family import served_media
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.request import Pooling, Prompt, Sampling
from despina.engine.runner.dummy_steps import DummyBatch, dummy_poolings, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import LoadError

_PROMPT_LENGTH = 40
# One for each of the sampler's ways.
_SAMPLINGS = (
    Sampling(),  # greedy
    Sampling(temperature=1.0, top_p=0.9),  # drawn from the head's own logits
    Sampling(temperature=1.0, repetition_penalty=1.1, num_logprobs=1),  # drawn from float32 logits
)


def _small_prompts(family: Family, settings: Settings, max_tokens: int) -> list[Prompt]:
    """Return a prompt of one token, a longer one, and one for each kind of media."""
    length = min(_PROMPT_LENGTH, max_tokens)
    prompts = [Prompt([0]), Prompt([0] * length)]
    for media_family in served_media(family, settings):
        item = media_family.small_item(media_family.default_options(settings))
        placed = PlacedMedia(media_family.modality.encode(), 0, item)
        prompt = media_family.assemble(item.token_ids, [placed])
        token_ids = prompt.token_ids[:max_tokens]
        prompts.append(replace(prompt, token_ids=token_ids, bidirectional_spans=[]))
    return prompts


def _kinds_of_request(model: Model) -> list[tuple[Sampling, Pooling | None]]:
    if model.can_generate:
        return [(sampling, None) for sampling in _SAMPLINGS]
    return [(Sampling(), pooling) for pooling in dummy_poolings(model)]


def warm_up(
    model: Model,
    family: Family,
    settings: Settings,
    max_length: int,
    runner_type: type[ModelRunner] = ModelRunner,
) -> None:
    """Run a few small steps to compile the kernels. The ops' self-test has compiled those for attention."""
    prompts = _small_prompts(family, settings, max_tokens=max_length - 1)
    longest = max(len(prompt.token_ids) for prompt in prompts)
    num_rows = sum(len(prompt.token_ids) for prompt in prompts)
    layout = KVLayout.of(model.decoder.spec, settings.block_size, model.kv_dtype)
    runner = runner_type(
        model,
        num_blocks=max(1, layout.scratch_blocks(num_rows)),
        block_size=settings.block_size,
        max_num_reqs=len(prompts),
        context_length=longest + 1,
    )
    for sampling, pooling in _kinds_of_request(model):
        batch = DummyBatch(layout)
        for prompt in prompts:
            batch.add(prompt, sampling, pooling=pooling)
        output = run_steps(runner, [batch.prefill()])
        if output.failures:
            first_failure = next(iter(output.failures.values()))
            raise LoadError(f"in the warm-up, {first_failure}")
