"""Takes a media item's embeddings from a transformers model, as they enter its language model."""

from collections.abc import Callable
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


def _is_plain(name: str, value: Tensor) -> bool:
    """Return whether the language model's argument `name` only says what holds for text anyway."""
    if name in ("position_ids", "cache_position"):
        return value.dim() <= 2 and bool((value == torch.arange(value.shape[-1], device=value.device)).all())
    if name == "attention_mask":  # as the eager implementation has it: zero where a key is seen
        return bool(value.all() if value.dim() == 2 else not (value == 0).triu(1).any())
    return name in ("input_ids", "inputs_embeds")


class HfEncoder(Encoder):
    kernel_obstacle = "it is in transformers' code"

    def __init__(self, model: Any, media_token_ids: list[int], is_handled: Callable[..., bool]) -> None:
        """`is_handled(name, value, input_ids)` says whether the engine does what such an argument asks."""
        super().__init__(None)
        self._model = [model]  # the decoder owns its weights
        self._media_token_ids = media_token_ids
        self._is_handled = is_handled

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(np.full(len(inputs), _MANY_ROWS))

    def forward(self, attention: None, input_ids: Tensor, **inputs: Tensor) -> Layers:
        (model,), seen = self._model, dict[str, Any]()

        def enter(**arguments: Any) -> None:
            seen.update(arguments)
            raise _Entered

        paged = attention_of(model)
        set_attention(model, "eager")  # so that a mask which the model makes for the item can be read
        try:
            with replacing_forward(model.get_decoder(), enter):
                model(input_ids=input_ids, use_cache=False, **inputs)
        except _Entered:
            pass
        finally:
            set_attention(model, paged)
        for name, value in seen.items():
            is_plain = all(_is_plain(name, leaf) for leaf in tree_leaves(value) if torch.is_tensor(leaf))
            if not (is_plain or self._is_handled(name, value, input_ids[0])):
                raise ValueError(f"its media reach the language model through `{name}` too")
        if seen.get("inputs_embeds") is None:
            raise ValueError("its media do not enter its language model as embeddings")
        is_media = torch.isin(input_ids[0], input_ids.new_tensor(self._media_token_ids))
        embeddings = seen["inputs_embeds"][0]
        if not torch.equal(embeddings[~is_media], model.get_input_embeddings()(input_ids)[0, ~is_media]):
            raise ValueError("its media change the embeddings of more than their placeholder tokens")
        yield
        return embeddings[is_media]
