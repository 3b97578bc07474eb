"""Proves that a model in transformers' code gives, through our cache, the logits that it gives by itself."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.transformers.compat import set_attention
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.media import HfMediaFamily, HfVisionFamily
from despina.engine.models.transformers.media_proof import needs_picture_proof, picture_logits
from despina.engine.ops.quantized_weight import FP8
from despina.engine.request import MediaItem, Prompt
from despina.engine.runner.dummy_steps import DummyBatch, all_logits, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.errors import DespinaError, LoadError, describe

PROOF_LENGTH = 10
_PROMPT_LENGTHS = (9, 8)  # the rest of each row counts as its output
# Chunks, as (request, start, end). Those of one token come first, as their rows do in a step's layout.
_STEPS = (
    [(0, 0, 4), (1, 0, 8)],  # two prompts
    [(1, 8, 9), (0, 4, 9)],  # a decode beside a prompt's second chunk
    [(0, 9, 10), (1, 9, 10)],  # two decodes
)
_BANNED_LOGIT = -1e4  # a model puts the tokens that it must never write below this


class _Tolerance(NamedTuple):
    error: float  # that rounding may cause, as a share of the logits' spread
    quantile: float  # of the rows' errors that is held to it


# In 16 bits, a router may choose another expert for a few tokens. So the worst rows do not count there.
_TOLERANCES = {
    torch.float32: _Tolerance(2e-3, quantile=1.0),
    torch.float16: _Tolerance(0.05, quantile=0.75),
    torch.bfloat16: _Tolerance(0.1, quantile=0.75),
    FP8: _Tolerance(0.3, quantile=0.75),  # for the graphs, which are proven on the real cache
}
_MAX_ERROR = 0.7  # unrelated logits differ by 1.4


class LogitsProof(NamedTuple):
    """What the model gave by itself, before we changed it. A runner must give the same."""

    token_ids: Tensor  # [2, PROOF_LENGTH]
    logits: Tensor  # [4, PROOF_LENGTH, vocabulary]; the last two from embeddings with rounding noise

    def has_room(self, runner: ModelRunner) -> bool:
        return _num_prompts(runner) > 0

    def check(self, runner: ModelRunner) -> None:
        self.check_errors(self._run(runner), runner.model, "a short run")

    def check_errors(self, errors: list[float], model: Model, run: str) -> None:
        plain, noisy = self.logits.flatten(0, 1).chunk(2)
        error = excess_error(errors, row_errors(noisy, plain, model.dtype), model)
        if error is not None:
            raise LoadError(
                f"in {run}, its logits differ from its own forward pass's by {error:.2g} of their spread"
            )

    def _run(self, runner: ModelRunner) -> list[float]:
        """Run as many of the prompts as `runner` has room for, and return the error of each row."""
        num_prompts = _num_prompts(runner)
        batch = DummyBatch(runner.pool.layout, runner.pool.num_blocks)
        for request, length in enumerate(_PROMPT_LENGTHS[:num_prompts]):
            token_ids = self.token_ids[request].tolist()
            prompt = Prompt(token_ids[:length])
            batch.add(prompt, output_ids=token_ids[length:])
        errors = []
        for step in _STEPS:
            chunks = []
            expected = []
            for request, start, end in step:
                if request < num_prompts:
                    chunks.append((request, start, end))
                    expected.append(self.logits[request, start:end])
            logits = all_logits(runner, batch.step(chunks))
            errors += row_errors(logits, torch.cat(expected), runner.model.dtype)
        run_steps(runner, [batch.release()])
        return errors


def excess_error(errors: list[float], own_errors: list[float], model: Model) -> float | None:
    """Return the typical one of the rows' `errors`, if rounding does not explain it.

    `own_errors` are those that rounding noise causes in the model's own forward pass.
    """
    coarsest = model.kv_dtype
    if model.is_quantized and coarsest != FP8:
        coarsest = torch.bfloat16  # a CPU rounds the inputs of integer weights to 8 bits
    usual = _TOLERANCES[coarsest]
    # Deep models with routers or states can magnify any rounding, their own too.
    own_error = _quantile(own_errors, usual.quantile)
    for_this_model = min(2 * own_error, _MAX_ERROR)
    error = _quantile(errors, usual.quantile)
    return error if error > max(usual.error, for_this_model) else None


def proof_token_ids(config: Any, vocab_size: int) -> Tensor:
    """Choose two rows of ordinary tokens. A token that the config names, such as an image's, is special."""
    special_ids = []
    for part in (config, config.get_text_config(decoder=True)):
        for key, value in vars(part).items():
            if "token_id" in key or "token_index" in key:
                special_ids.append(value)
    generator = torch.Generator().manual_seed(0)
    lowest = vocab_size // 8  # special tokens lie at either end of a vocabulary
    highest = vocab_size * 3 // 4
    drawn = torch.randint(lowest, highest, (99,), generator=generator)
    ordinary = [token_id for token_id in drawn.tolist() if token_id not in special_ids]
    chosen = ordinary[: 2 * PROOF_LENGTH]
    return torch.tensor(chosen).view(2, -1)


def adding_noise(source: Any, precision: torch.dtype) -> AbstractContextManager[object]:
    """Return a context in which the embeddings of a batch's second half have their last bits changed."""

    def add_noise(module: object, arguments: object, embeddings: Tensor) -> None:
        copies = embeddings[len(embeddings) // 2 :]
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(copies.shape, generator=generator).to(copies)
        copies += copies * noise * torch.finfo(precision).eps

    return source.get_input_embeddings().register_forward_hook(add_noise)


def own_logits(source: Any, token_ids: Tensor, precision: torch.dtype, device: torch.device) -> Tensor:
    """Return the logits of `token_ids`, and then of the same with their embeddings' last bits changed."""
    set_attention(source, "eager")  # the one implementation that every model has, with all its options
    twice = token_ids.repeat(2, 1).to(device)
    with adding_noise(source, precision):
        output = source(input_ids=twice, use_cache=False)
    return output.logits.cpu()


def _num_prompts(runner: ModelRunner) -> int:
    """Count the proof's prompts that `runner` has room for."""
    if runner.context_length <= PROOF_LENGTH:
        return 0
    blocks_per_prompt = runner.pool.layout.blocks_to_keep(PROOF_LENGTH)
    in_pool = runner.pool.num_blocks // blocks_per_prompt
    in_table = len(runner.request_table.num_tokens)
    return min(len(_PROMPT_LENGTHS), in_pool, in_table)


def row_errors(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> list[float]:
    """Return each row's error, as a share of its spread."""
    is_banned = expected < _BANNED_LOGIT
    vocab_size = expected.shape[1]
    unpadded = logits[:, :vocab_size]
    ours = unpadded.float().masked_fill(is_banned, 0)
    theirs = expected.float().masked_fill(is_banned, 0)
    # Logits with a large common offset, as GPT-2's, are rounded coarsely beside their spread.
    magnitude = theirs.abs().mean(dim=1)
    rounding = torch.finfo(dtype).eps * magnitude
    excess = (ours - theirs).std(dim=1) - rounding
    spread = theirs.std(dim=1).clamp(min=1e-6)
    errors = excess / spread
    return errors.nan_to_num(torch.inf).tolist()


def _quantile(errors: list[float], quantile: float) -> float:
    return float(np.quantile(errors, quantile, method="lower"))


@torch.inference_mode()
def prove_encoder(family: HfMediaFamily, runner: ModelRunner) -> None:
    """Raise unless a small item passes the encoder, which checks how media enter the language model."""
    media = family.small_item({})
    item = MediaItem(family.modality.encode(), media.inputs, media.embedding_offsets)
    failures: dict[int, DespinaError] = {}
    runner.encoder_cache.fetch([(0, item)], failures)
    if failures:
        raise LoadError(f"{failures[0]}; {_only_text(family)}")


def prove_pictures(family: HfVisionFamily, model: Model, block_size: int) -> None:
    """Raise unless a prompt with images gets the positions, masks and features that the model gives it."""
    assert isinstance(model.proof, LogitsProof)
    try:
        logits = picture_logits(family, model, block_size)
        if logits:
            model.proof.check_errors(row_errors(*logits, model.dtype), model, "a prompt with images")
    except (ValueError, DespinaError) as error:
        raise LoadError(f"{error}; {_only_text(family)}") from error


def _only_text(family: HfMediaFamily) -> str:
    return f"to serve only text, set `limit_mm_per_prompt` to 0 for `{family.modality}`"


def prove_model(model: Model, family: HfFamily, block_size: int, media: Sequence[MediaFamily]) -> None:
    """Prove a model that has just been loaded, and its encoder for each kind of `media`, on a small pool."""
    assert model.proof is not None
    layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
    num_prompts = len(_PROMPT_LENGTHS)
    num_blocks = num_prompts * layout.blocks_to_keep(PROOF_LENGTH)
    runner = ModelRunner(model, num_blocks, block_size, num_prompts, context_length=PROOF_LENGTH + 1)
    try:
        model.proof.check(runner)
        for part in media:
            if model.encoder and isinstance(part, HfMediaFamily):
                prove_encoder(part, runner)
            if model.encoder and isinstance(part, HfVisionFamily) and needs_picture_proof(part, model):
                prove_pictures(part, model, block_size)
    except Exception as error:
        raise family.refusal(describe(error)) from error
