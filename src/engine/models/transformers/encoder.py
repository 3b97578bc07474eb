"""Takes a media item's embeddings from a transformers model, as they enter its language model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from despina.engine.layers.tower import Encoder, Inputs, Layers, TowerLayout
from despina.engine.models.transformers.compat import attention_of, replacing_forward, set_attention

_MANY_ROWS = 1 << 15  # so that each item is encoded alone: their inputs need not concatenate


class _Entered(Exception):
    """Stops the model where its language model would start."""


class HfEncoder(Encoder):
    """Runs the whole model on an item's own tokens, as far as the start of its language model.

    It refuses an item that reaches the language model in any other way than as its placeholders' embeddings.
    """

    kernel_obstacle = "it is in transformers' code"

    def __init__(self, model: Any, media_token_ids: list[int], is_handled: Callable[..., bool]) -> None:
        """`is_handled(name, value, input_ids)` says whether the engine does what such an argument asks."""
        super().__init__(None)
        self._model = [model]  # in a list, it is no submodule; the decoder owns its weights
        self._media_token_ids = media_token_ids
        self._is_handled = is_handled

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(np.full(len(inputs), _MANY_ROWS))

    def forward(self, attention: None, input_ids: Tensor, **inputs: Tensor) -> Layers:
        (model,) = self._model
        (token_ids,) = input_ids
        arguments = _language_model_arguments(model, input_ids, inputs)
        for name, value in arguments.items():
            if not _is_plain(name, value) and not self._is_handled(name, value, token_ids):
                raise ValueError(f"its media reach the language model through `{name}` too")
        if arguments.get("inputs_embeds") is None:
            raise ValueError("its media do not enter its language model as embeddings")
        embeddings = arguments["inputs_embeds"][0]
        is_media = torch.isin(token_ids, token_ids.new_tensor(self._media_token_ids))
        table = model.get_input_embeddings()
        of_text = table(input_ids)[0]
        if not torch.equal(embeddings[~is_media], of_text[~is_media]):
            raise ValueError("its media change the embeddings of more than their placeholder tokens")
        yield
        return embeddings[is_media]


def _language_model_arguments(model: Any, input_ids: Tensor, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Run `model` until it calls its language model, and return the arguments of that call."""
    caught: dict[str, Any] = {}

    def catch(**arguments: Any) -> None:
        caught.update(arguments)
        raise _Entered

    paged = attention_of(model)
    set_attention(model, "eager")  # so that a mask which the model makes for the item can be read
    try:
        with suppress(_Entered), replacing_forward(model.get_decoder(), catch):
            model(input_ids=input_ids, use_cache=False, **inputs)
    finally:
        set_attention(model, paged)
    return caught


def _is_plain(name: str, value: Any) -> bool:
    """Return whether the language model's argument `name` only says what holds for text anyway."""
    tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]
    if name in ("position_ids", "cache_position"):
        return all(map(_counts_from_zero, tensors))
    if name == "attention_mask":
        return all(map(_is_causal, tensors))
    return not tensors or name in ("input_ids", "inputs_embeds")


def _counts_from_zero(positions: Tensor) -> bool:
    if positions.dim() > 2:
        return False
    in_order = torch.arange(positions.shape[-1], device=positions.device)
    return bool((positions == in_order).all())


def _is_causal(mask: Tensor) -> bool:
    if mask.dim() == 2:  # it marks the tokens that are not padding
        return bool(mask.all())
    is_seen = mask == 0  # as the eager implementation has it
    return not is_seen.triu(1).any()
