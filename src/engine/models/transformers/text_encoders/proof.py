"""Proves that an encoder gives texts that are packed into one step the states that it gives each alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.transformers.compat import set_attention
from despina.engine.models.transformers.proof import (
    PROOF_LENGTH,
    adding_noise,
    excess_error,
    proof_token_ids,
    row_errors,
)
from despina.engine.request import Prompt
from despina.engine.runner.dummy_steps import DummyBatch, dummy_poolings, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.step import Step
from despina.errors import LoadError

_SHORTER_LENGTH = 7
_NUM_ROWS = PROOF_LENGTH + _SHORTER_LENGTH


def _proof_texts(config: Any, num_segments: int) -> list[Tensor]:
    """Choose the token ids of two texts. The second is a pair, if the model has token types.

    The first has the tokens that a model may treat apart, such as by counting them over all its input.
    """
    first, second = proof_token_ids(config, config.vocab_size)
    for place, key in enumerate(("pad_token_id", "mask_token_id"), start=1):
        token_id = getattr(config, key, None)
        if token_id is not None and 0 <= token_id < config.vocab_size:
            first[place] = token_id
    second = second[:_SHORTER_LENGTH]
    second[_SHORTER_LENGTH // 2 :] += (num_segments - 1) * config.vocab_size
    return [first, second]


class StatesProof(NamedTuple):
    """What the model gave by itself, before we changed it. A runner must give the same."""

    texts: list[Tensor]  # their token ids
    states: Tensor  # [tokens of all the texts, hidden]
    noisy_states: Tensor  # the same, from embeddings with rounding noise

    @classmethod
    def take(cls, source: Any, num_segments: int, precision: torch.dtype) -> "StatesProof":
        """Run each text alone through `source`, which makes its own positions and masks."""
        vocab_size = source.config.vocab_size
        texts = _proof_texts(source.config, num_segments)
        set_attention(source, "eager")
        results = []
        for text in texts:
            twice = text.repeat(2, 1).to(source.device)
            inputs = {"input_ids": twice % vocab_size}
            if num_segments > 1:
                inputs["token_type_ids"] = twice // vocab_size
            with adding_noise(source, precision):
                results.append(source(**inputs).last_hidden_state.cpu())
        states, noisy_states = torch.cat(results, dim=1)
        return cls(texts, states, noisy_states)

    def has_room(self, runner: ModelRunner) -> bool:
        has_blocks = runner.pool.num_blocks >= runner.pool.layout.scratch_blocks(_NUM_ROWS)
        return has_blocks and runner.context_length >= PROOF_LENGTH

    @torch.inference_mode()
    def check(self, runner: ModelRunner) -> None:
        model = runner.model
        pooling, *_ = dummy_poolings(model)
        batch = DummyBatch(runner.pool.layout)
        for text in self.texts[: runner.max_num_reqs]:
            batch.add(Prompt(text.tolist()), pooling=pooling)
        result = runner.launch(Step(batch.prefill(), wants_hidden_states=True))
        result.collect()
        assert result.hidden_states
        states = result.hidden_states.rows.cpu()
        run_steps(runner, [batch.release()])

        errors = row_errors(states, self.states[: len(states)], model.dtype)
        own_errors = row_errors(self.noisy_states, self.states, model.dtype)
        error = excess_error(errors, own_errors, model)
        if error is not None:
            raise LoadError(
                f"in a short run, its hidden states differ from its own forward pass's by {error:.2g} of "
                "their spread"
            )


def prove_encoder(model: Model, block_size: int) -> None:
    """Prove an encoder that has just been loaded, on a runner of its own."""
    assert isinstance(model.proof, StatesProof)
    layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
    runner = ModelRunner(
        model,
        num_blocks=layout.scratch_blocks(_NUM_ROWS),
        block_size=block_size,
        max_num_reqs=len(model.proof.texts),
        context_length=PROOF_LENGTH + 1,
    )
    model.proof.check(runner)
