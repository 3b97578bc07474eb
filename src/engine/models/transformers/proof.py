"""Proves that a model in transformers' code gives, through our cache, the logits that it gives by itself."""

import numpy as np
import torch
from torch import Tensor

from despina.engine.config.settings import Settings
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.models.media_family import served_media
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.loader import PROOF_LENGTH, HfModel
from despina.engine.models.transformers.media import HfMediaFamily
from despina.engine.ops.quantized_weight import FP8
from despina.engine.request import MediaItem, Prompt
from despina.engine.runner.dummy_steps import DummyBatch, all_logits, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import DespinaError, LoadError, describe

# (request, start, end): two prompts in one step, a prompt's second chunk beside a decode, and two decodes.
_STEPS = ([(0, 0, 4), (1, 0, 8)], [(1, 8, 9), (0, 4, 9)], [(0, 9, 10), (1, 9, 10)])
_PROMPT_LENGTHS = (9, 8)
# The error that rounding may cause, as a share of the logits' spread, and the share of rows held to it.
# In 16 bits, a router may choose another expert for a few tokens.
_TOLERANCE = {torch.float32: (2e-3, 1.0), torch.float16: (0.05, 0.75), torch.bfloat16: (0.1, 0.75)}
_TOLERANCE[FP8] = (0.3, 0.75)  # for the graphs, which are proven on the real cache
_MAX_TOLERANCE = 0.7  # unrelated logits differ by 1.4


def _num_prompts(runner: ModelRunner) -> int:
    """Count the proof's prompts that `runner` has room for."""
    if runner.context_length <= PROOF_LENGTH:
        return 0
    in_pool = runner.pool.num_blocks // runner.pool.layout.blocks_to_keep(PROOF_LENGTH)
    return min(len(_PROMPT_LENGTHS), len(runner.request_table.num_tokens), in_pool)


def _errors(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> list[float]:
    """Return each row's error, as a share of its spread."""
    is_banned = expected < -1e4
    eps = torch.finfo(dtype).eps
    ours, theirs = (
        part.float().masked_fill(is_banned, 0) for part in (logits[:, : expected.shape[1]], expected)
    )
    # Logits with a large common offset, as GPT-2's, are rounded coarsely beside their spread.
    excess = (ours - theirs).std(dim=1) - eps * theirs.abs().mean(dim=1)
    return (excess / theirs.std(dim=1).clamp(min=1e-6)).nan_to_num(torch.inf).tolist()


def prove(model: HfModel, runner: ModelRunner) -> None:
    """Raise unless an idle `runner` gives `model`'s own logits. It is idle again afterwards."""
    batch = DummyBatch(runner.pool.layout, runner.pool.num_blocks)
    count = _num_prompts(runner)
    for index, length in enumerate(_PROMPT_LENGTHS[:count]):
        token_ids = model.proof_ids[index].tolist()
        batch.add(Prompt(token_ids[:length]), output_ids=token_ids[length:])
    errors = []
    for step in _STEPS:
        chunks = [chunk for chunk in step if chunk[0] < count]
        logits = all_logits(runner, batch.step(chunks))
        order = sorted(chunks, key=lambda chunk: chunk[2] - chunk[1] > 1)  # as the layout has them
        expected = torch.cat([model.proof_logits[index, start:end] for index, start, end in order])
        errors += _errors(logits, expected, model.dtype)
    run_steps(runner, [batch.release()])
    # A CPU rounds the inputs of integer weights to 8 bits.
    is_as_kv = model.kv_dtype == FP8 or not model.is_quantized
    tolerance, share = _TOLERANCE[model.kv_dtype if is_as_kv else torch.bfloat16]
    # Deep models with routers or states can magnify any rounding, their own too.
    plain, noisy = model.proof_logits.flatten(0, 1).chunk(2)
    noise = float(np.quantile(_errors(noisy, plain, model.dtype), share, method="lower"))
    tolerance = max(tolerance, min(2 * noise, _MAX_TOLERANCE))
    if (error := np.quantile(errors, share, method="lower")) > tolerance:
        raise LoadError(
            f"in a short run, its logits differ from its own forward pass's by {error:.2g} of their spread"
        )


@torch.inference_mode()
def prove_encoder(family: HfMediaFamily, runner: ModelRunner) -> None:
    """Raise unless a small item passes the encoder, which checks how media enter the language model."""
    media = family.small_item({})
    failures = dict[int, DespinaError]()
    runner.encoder_cache.fetch(
        [(0, MediaItem(family.modality.encode(), media.inputs, media.embedding_offsets))], failures
    )
    if failures:
        remedy = f"to serve only text, set `limit_mm_per_prompt` to 0 for `{family.modality}`"
        raise LoadError(f"{failures[0]}; {remedy}")


def prove_model(model: HfModel, family: HfFamily, settings: Settings) -> None:
    layout = KVLayout.of(model.decoder.spec, settings.block_size, model.kv_dtype)
    runner = ModelRunner(
        model, 2 * layout.blocks_to_keep(PROOF_LENGTH), settings.block_size, 2, PROOF_LENGTH + 1
    )
    try:
        prove(model, runner)
        for part in served_media(family, settings) if model.encoder else ():
            if isinstance(part, HfMediaFamily):
                prove_encoder(part, runner)
    except Exception as error:
        raise family.refusal(describe(error)) from error


def has_room(runner: ModelRunner) -> bool:
    """Say whether `runner`'s context and KV pool can hold a proof."""
    return _num_prompts(runner) > 0


def prove_graphs(runner: ModelRunner) -> None:
    """Prove the model again, since a graph leaves out whatever its Python does at each step."""
    assert isinstance(runner.model, HfModel)
    prove(runner.model, runner)
