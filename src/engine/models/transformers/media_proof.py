"""Proves with a real prompt that a model's pictures get their positions, masks and deep-stack features."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.models.transformers.compat import attention_of, set_attention
from despina.engine.models.transformers.encoder import HfEncoder
from despina.engine.models.transformers.language_model_call import Arguments, language_model_arguments
from despina.engine.models.transformers.lookahead import Lookahead, picture_spans
from despina.engine.models.transformers.media import HfVisionFamily
from despina.engine.models.transformers.positions import are_plain, shifts_of
from despina.engine.request import Prompt
from despina.engine.runner.dummy_steps import DummyBatch, run_steps
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.runner.step import Step

_NUM_ROWS = 8  # at the prompt's end, whose logits are compared


def needs_picture_proof(family: HfVisionFamily, model: Model) -> bool:
    """Return whether pictures do more than replace tokens. If not, the encoder's check is a whole proof."""
    has_deepstack = model.decoder.spec.num_deepstack > 0
    return has_deepstack or family.rules.has_mrope or family.lookahead is not Lookahead.NOWHERE


@torch.inference_mode()
def picture_logits(family: HfVisionFamily, model: Model, block_size: int) -> tuple[Tensor, Tensor] | None:
    """Check a sample prompt's positions and masks, and return its last logits: ours, and the model's own.

    Return None with several ranks, since only this one has the encoder.
    """
    assert isinstance(model.encoder, HfEncoder)
    source: Any = model.decoder.model
    prompt, last_id, whole = family.sample_prompt()
    inputs = {name: _on_device(array, model) for name, array in whole.items()}
    arguments = language_model_arguments(source, inputs)
    model.encoder.check_arguments(arguments, inputs)
    _check_prompt(prompt, arguments, inputs)
    if model.shard.num_ranks > 1:
        return None
    ours = _paged_rows(model, prompt, last_id, block_size)
    theirs = _own_rows(source, arguments)
    logits = model.decoder.logits(torch.cat([ours[-_NUM_ROWS:], theirs[-_NUM_ROWS:]])).cpu()
    return logits[:_NUM_ROWS], logits[_NUM_ROWS:]


def _on_device(array: np.ndarray, model: Model) -> Tensor:
    tensor = torch.from_numpy(array).to(model.device)
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor


def _check_prompt(prompt: Prompt, arguments: Arguments, inputs: Arguments) -> None:
    """Compare exactly. In 16 bits, logits would hide a small error in the positions."""
    position_ids = arguments.get("position_ids")
    if position_ids is None or are_plain(position_ids):
        has_same_positions = prompt.position_shifts is None
    else:
        shifts = prompt.position_shifts
        has_same_positions = shifts is not None and np.array_equal(shifts, shifts_of(position_ids))
    if not has_same_positions:
        raise ValueError("the positions in a prompt with images depend on more than the images' sizes")
    if prompt.bidirectional_spans and prompt.bidirectional_spans != picture_spans(inputs):
        raise ValueError("its processor marks other tokens as an image's in a text than alone")


def _paged_rows(model: Model, prompt: Prompt, last_id: int, block_size: int) -> Tensor:
    """Return the hidden states of `prompt`, and of a decode of `last_id` after it."""
    length = len(prompt.token_ids)
    layout = KVLayout.of(model.decoder.spec, block_size, model.kv_dtype)
    num_blocks = layout.blocks_to_keep(length + 1)
    runner = ModelRunner(model, num_blocks, block_size, max_num_reqs=1, context_length=length + 2)
    batch = DummyBatch(layout, num_blocks)
    batch.add(prompt, output_ids=[last_id])
    rows = []
    for chunk in [(0, 0, length), (0, length, length + 1)]:
        result = runner.launch(Step(batch.step([chunk]), wants_hidden_states=True))
        for failure in result.collect().failures.values():
            raise failure
        assert result.hidden_states
        rows.append(result.hidden_states.rows)
    run_steps(runner, [batch.release()])
    return torch.cat(rows)


def _own_rows(source: Any, arguments: Arguments) -> Tensor:
    """Run the language model with its own attention, masks, RoPE and deep-stack code."""
    paged = attention_of(source)
    set_attention(source, "eager")
    try:
        return source.get_decoder()(**arguments).last_hidden_state[0]
    finally:
        set_attention(source, paged)
