"""The ways in which an image's tokens may see later ones, and how to tell them from a model's masks."""

from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from despina.engine.models.transformers.language_model_call import Arguments
from despina.engine.request import Span

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # the processors' names for what each token is
_PICTURE_TYPES = (1, 2)  # of an image's tokens, and of a video's


class Lookahead(Enum):
    """Where the tokens of one picture see each other."""

    NOWHERE = auto()
    EVERYWHERE = auto()  # as in Gemma 3
    IN_WINDOWS = auto()  # only in sliding-window layers, as in Gemma 4


def picture_spans(inputs: Arguments) -> list[Span]:
    """Return each run of a picture's tokens, by the token types among a model's `inputs`."""
    for name in TOKEN_TYPES:
        if name in inputs:
            in_picture = np.isin(inputs[name][0].cpu(), _PICTURE_TYPES)
            edges = np.flatnonzero(np.diff(in_picture, prepend=False, append=False))
            return [Span(start, end) for start, end in edges.reshape(-1, 2).tolist()]
    return []


def is_followed(lookahead: Lookahead, masks: Any, inputs: Arguments, config: Any) -> bool:
    """Return whether the engine shows each query the keys that `masks` do, which a model made for `inputs`.

    `masks` is one mask of the eager implementation, or a dict of them by the type of layer. How far back a
    token sees is known from the trace, and so matters only inside a picture.
    """
    by_type = masks if isinstance(masks, dict) else {"full_attention": masks}
    spans = picture_spans(inputs)
    for layer_type, mask in by_type.items():
        if mask is None or mask.dim() == 2:  # the second marks the tokens that are not padding
            is_causal = mask is None or bool(mask.all())
            if not is_causal or (spans and _looks_ahead(lookahead, layer_type)):
                return False
            continue
        is_seen = mask[0, 0] == 0
        in_span = torch.zeros_like(is_seen)
        if _looks_ahead(lookahead, layer_type):
            for start, end in spans:
                in_span[start:end, start:end] = True
        if lookahead is Lookahead.IN_WINDOWS and layer_type == "sliding_attention":
            window = config.get_text_config(decoder=True).sliding_window
            in_span = in_span.triu(1 - window)
        if not _agrees(is_seen, in_span):
            return False
    return True


def _looks_ahead(lookahead: Lookahead, layer_type: str) -> bool:
    if lookahead is Lookahead.IN_WINDOWS:
        return layer_type == "sliding_attention"
    return lookahead is Lookahead.EVERYWHERE


def _agrees(is_seen: Tensor, in_span: Tensor) -> bool:
    """Return whether a query sees all the keys `in_span`, and no other later one."""
    return bool(is_seen[in_span].all()) and torch.equal(is_seen.triu(1), in_span.triu(1))
