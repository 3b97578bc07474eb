"""Proves that a model in transformers' code gives, through our cache, the logits that it gives by itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.transformers.compat import set_attention
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.media import HfMediaFamily
from despina.engine.ops.quantized_weight import FP8
from despina.engine.request import MediaItem, Prompt
from despina.engine.runner.dummy_steps import DummyBatch, all_logits, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import DespinaError, LoadError, describe

PROOF_LENGTH = 10
# (request, start, end): two prompts in one step, a prompt's second chunk beside a decode, and two decodes.
_STEPS = ([(0, 0, 4), (1, 0, 8)], [(1, 8, 9), (0, 4, 9)], [(0, 9, 10), (1, 9, 10)])
_PROMPT_LENGTHS = (9, 8)
# The error that rounding may cause, as a share of the logits' spread, and the share of rows held to it.
# In 16 bits, a router may choose another expert for a few tokens.
_TOLERANCE = {torch.float32: (2e-3, 1.0), torch.float16: (0.05, 0.75), torch.bfloat16: (0.1, 0.75)}
_TOLERANCE[FP8] = (0.3, 0.75)  # for the graphs, which are proven on the real cache
_MAX_TOLERANCE = 0.7  # unrelated logits differ by 1.4


class LogitsProof(NamedTuple):
    """What the model gave by itself, before we changed it."""

    token_ids: Tensor  # [2, PROOF_LENGTH]
    logits: Tensor  # [4, PROOF_LENGTH, vocabulary]; the last two from embeddings with rounding noise

    def has_room(self, runner: ModelRunner) -> bool:
        return _num_prompts(runner) > 0

    def check(self, runner: ModelRunner) -> None:
        _prove(self, runner)


def proof_token_ids(config: Any, vocab_size: int) -> Tensor:
    """Choose two rows of ordinary tokens. A token that the config names, such as an image's, is special."""
    special_ids = []
    for part in (config, config.get_text_config(decoder=True)):
        special_ids += [value for key, value in vars(part).items() if "token_i" in key]
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(vocab_size // 8, vocab_size * 3 // 4, (99,), generator=generator)
    ordinary = [token_id for token_id in drawn.tolist() if token_id not in special_ids]
    return torch.tensor(ordinary[: 2 * PROOF_LENGTH]).view(2, -1)


def own_logits(source: Any, token_ids: Tensor, precision: torch.dtype) -> Tensor:
    """Return the logits of `token_ids`, and then of the same with their embeddings' last bits changed."""

    def add_noise(module: object, arguments: object, embeddings: Tensor) -> None:
        copies = embeddings[len(token_ids) :]
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(copies.shape, generator=generator).to(copies)
        copies += copies * noise * torch.finfo(precision).eps

    set_attention(source, "eager")  # the one implementation that every model has, with all its options
    twice = token_ids.repeat(2, 1).to(source.device)
    with source.get_input_embeddings().register_forward_hook(add_noise):
        return source(input_ids=twice, use_cache=False).logits.cpu()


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


def _prove(proof: LogitsProof, runner: ModelRunner) -> None:
    """Raise unless an idle `runner` gives its model's own logits. It is idle again afterwards."""
    model = runner.model
    batch = DummyBatch(runner.pool.layout, runner.pool.num_blocks)
    count = _num_prompts(runner)
    for index, length in enumerate(_PROMPT_LENGTHS[:count]):
        token_ids = proof.token_ids[index].tolist()
        batch.add(Prompt(token_ids[:length]), output_ids=token_ids[length:])
    errors = []
    for step in _STEPS:
        chunks = [chunk for chunk in step if chunk[0] < count]
        logits = all_logits(runner, batch.step(chunks))
        order = sorted(chunks, key=lambda chunk: chunk[2] - chunk[1] > 1)  # as the layout has them
        expected = torch.cat([proof.logits[index, start:end] for index, start, end in order])
        errors += _errors(logits, expected, model.dtype)
    run_steps(runner, [batch.release()])
    # A CPU rounds the inputs of integer weights to 8 bits.
    is_as_kv = model.kv_dtype == FP8 or not model.is_quantized
    tolerance, share = _TOLERANCE[model.kv_dtype if is_as_kv else torch.bfloat16]
    # Deep models with routers or states can magnify any rounding, their own too.
    plain, noisy = proof.logits.flatten(0, 1).chunk(2)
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


def prove_model(model: Model, family: HfFamily, block_size: int, media: Sequence[MediaFamily]) -> None:
    """Prove a model that has just been loaded, and its encoder for each kind of `media`, on a small pool."""
    assert model.proof is not None
    layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
    runner = ModelRunner(model, 2 * layout.blocks_to_keep(PROOF_LENGTH), block_size, 2, PROOF_LENGTH + 1)
    try:
        model.proof.check(runner)
        for part in media:
            if model.encoder and isinstance(part, HfMediaFamily):
                prove_encoder(part, runner)
    except Exception as error:
        raise family.refusal(describe(error)) from error
