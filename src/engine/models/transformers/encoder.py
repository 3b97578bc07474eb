"""Takes a media item's embeddings from a transformers model, as they enter its language model."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from despina.engine.layers.tower import Encoder, Inputs, Layers, TowerLayout
from despina.engine.models.transformers.deepstack import (
    DEEPSTACK_ARGUMENTS,
    deepstack_features,
    deepstack_layers,
)
from despina.engine.models.transformers.language_model_call import Arguments, language_model_arguments
from despina.engine.models.transformers.lookahead import is_followed
from despina.engine.models.transformers.media import HfMediaFamily
from despina.engine.models.transformers.positions import are_plain, num_position_axes

_MANY_ROWS = 1 << 15  # so that each item is encoded alone: their inputs need not concatenate


class HfEncoder(Encoder):
    """Runs the whole model on an item's own tokens, as far as the start of its language model.

    It refuses an item that reaches the language model in a way that the engine does not follow.
    """

    kernel_obstacle = "it is in transformers' code"

    def __init__(self, model: Any, family: HfMediaFamily) -> None:
        super().__init__(None)
        self._model = [model]  # in a list, it is no submodule; the decoder owns its weights
        self._family = family
        self._has_mrope = family.gives_positions and num_position_axes(model) > 0
        self._deepstack_layers = deepstack_layers(family.config)

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(np.full(len(inputs), _MANY_ROWS))

    def forward(self, attention: None, **inputs: Tensor) -> Layers:
        (model,) = self._model
        arguments = language_model_arguments(model, inputs)
        self.check_arguments(arguments, inputs)
        (token_ids,) = inputs["input_ids"]
        embeddings = arguments["inputs_embeds"][0]
        is_media = torch.isin(token_ids, token_ids.new_tensor(self._family.media_token_ids))
        table = model.get_input_embeddings()
        text_ids = token_ids.masked_fill(is_media, 0)  # a placeholder may lie past the table's end
        of_text = table(text_ids[None])[0]
        if not torch.equal(embeddings[~is_media], of_text[~is_media]):
            raise ValueError("its media change the embeddings of more than their placeholder tokens")
        features = deepstack_features(arguments, self._deepstack_layers, is_media)
        yield
        rows = embeddings[is_media]
        if features:
            return torch.cat([rows, *features], dim=1).to(rows.dtype)
        # An item without features, such as a clip, gets zeros for them.
        return F.pad(rows, (0, rows.shape[1] * len(self._deepstack_layers)))

    def check_arguments(self, arguments: Arguments, inputs: Arguments) -> None:
        """Raise unless the engine does all that the language model's `arguments` for `inputs` ask."""
        (token_ids,) = inputs["input_ids"]
        for name, value in arguments.items():
            is_followed_here = self._is_followed(name, value, inputs)
            if not (is_followed_here or self._family.handles(name, value, token_ids)):
                raise ValueError(f"its media reach the language model through `{name}` too")
        if arguments.get("inputs_embeds") is None:
            raise ValueError("its media do not enter its language model as embeddings")

    def _is_followed(self, name: str, value: Any, inputs: Arguments) -> bool:
        tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]
        if name == "position_ids" and self._has_mrope:  # the prompt has them, from the model's own code
            return True
        if name in ("position_ids", "cache_position"):
            return all(map(are_plain, tensors))
        if name == "attention_mask":
            return is_followed(self._family.lookahead, value, inputs, self._family.config)
        return not tensors or name in ("input_ids", "inputs_embeds", *DEEPSTACK_ARGUMENTS)
