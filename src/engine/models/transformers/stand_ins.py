"""Finds how a model embeds a placeholder that stands for no item, as when it has written one itself."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from despina.engine.models.transformers.compat import replacing_forward

_MODALITIES = ("image", "video", "audio")


class _LookedUp(Exception):
    """Stops the model once it has looked its tokens up."""


def placeholder_stand_ins(model: Any) -> tuple[tuple[int, int], ...]:
    """Return each placeholder that `model` embeds as another token, with that token."""
    named = [getattr(model.config, f"{modality}_token_id", None) for modality in _MODALITIES]
    placeholders = [token_id for token_id in named if isinstance(token_id, int)]
    if not placeholders:
        return ()
    looked_up: list[int] = []

    def look_up(token_ids: Tensor, *_: object, **__: object) -> None:
        looked_up.extend(token_ids.flatten().tolist())
        raise _LookedUp

    input_ids = torch.tensor([placeholders], device=model.device)
    with suppress(_LookedUp), replacing_forward(model.get_input_embeddings(), look_up):
        model(input_ids=input_ids, use_cache=False)
    pairs = zip(placeholders, looked_up, strict=True)
    return tuple((placeholder, stand_in) for placeholder, stand_in in pairs if placeholder != stand_in)
