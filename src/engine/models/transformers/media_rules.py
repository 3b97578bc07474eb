"""Asks a model's own code for a prompt's positions, and for where its pictures' tokens look ahead.

A prompt is built in the frontend, which has no weights. But the model works both out from the tokens and the
pictures' sizes, before its language model starts. So a copy without weights can run that far.
"""

import logging
import threading
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.models.processed_media import PlacedMedia
from despina.engine.models.transformers.compat import from_config, replace_forward
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.language_model_call import Arguments, language_model_arguments
from despina.engine.models.transformers.lookahead import TOKEN_TYPES, Lookahead, is_followed, picture_spans
from despina.engine.models.transformers.positions import are_plain, num_position_axes, shifts_of
from despina.engine.request import Prompt
from despina.errors import InvalidRequest, describe

logger = logging.getLogger(__name__)

_NO_MASKS = "despina_without_masks"  # transformers makes masks only for a name that has a mask function
_TOKEN_INPUTS = ("input_ids", "attention_mask", *TOKEN_TYPES)
_TEXT_ID = 0  # stands for the first token of the output


class MediaRules:
    """How the language model reads a prompt with pictures. The proof at load checks what this finds."""

    def __init__(self, family: HfFamily, sample: Arguments) -> None:
        """`sample` is the processor's output for a text with one image."""
        self._config = family.config
        self._model = _without_weights(family)
        self._lock = threading.Lock()  # a run changes the model for a while
        self.has_mrope = num_position_axes(self._model) > 0
        self.lookahead = Lookahead.NOWHERE
        if picture_spans(sample):
            self.lookahead = self._find_lookahead(sample)

    def _find_lookahead(self, sample: Arguments) -> Lookahead:
        try:
            masks = self.arguments(sample).get("attention_mask")
        except Exception as error:
            logger.debug("The model cannot run without weights, so is taken as causal: %s", describe(error))
            return Lookahead.NOWHERE
        for lookahead in Lookahead:
            if is_followed(lookahead, masks, sample, self._config):
                return lookahead
        return Lookahead.NOWHERE  # which the encoder's check refuses

    def arguments(self, inputs: Arguments, attention: str = "eager") -> Arguments:
        """Return what the language model would get for a processor's `inputs`, if they had no pixels."""
        layout = {}
        for name, value in inputs.items():
            tensor = torch.as_tensor(value)
            if not _is_content(tensor):
                layout[name] = tensor
        with self._lock, torch.inference_mode():
            return language_model_arguments(self._model, layout, attention)

    def hold_for(self, inputs: Arguments) -> bool:
        """Return whether the pictures in a processor's `inputs` look ahead as a single one does."""
        if self.lookahead is Lookahead.NOWHERE:
            return True
        masks = self.arguments(inputs).get("attention_mask")
        return is_followed(self.lookahead, masks, inputs, self._config)

    def apply(self, prompt: Prompt, placed: list[PlacedMedia]) -> Prompt:
        """Return `prompt` with its position shifts and its bidirectional spans."""
        if not self.has_mrope and self.lookahead is Lookahead.NOWHERE:
            return prompt
        inputs = _whole_inputs([*prompt.token_ids, _TEXT_ID], placed)
        if self.has_mrope:
            prompt = replace(prompt, position_shifts=self._position_shifts(inputs))
        if self.lookahead is Lookahead.NOWHERE:
            return prompt
        needs_window = self.lookahead is Lookahead.IN_WINDOWS
        return replace(prompt, bidirectional_spans=picture_spans(inputs), spans_need_window=needs_window)

    def _position_shifts(self, inputs: Arguments) -> np.ndarray | None:
        try:
            position_ids = self.arguments(inputs, _NO_MASKS).get("position_ids")
            if position_ids is None or are_plain(position_ids):
                return None
            return shifts_of(position_ids)
        except Exception as error:
            raise InvalidRequest(
                f"the model cannot give positions to this prompt's media ({describe(error):.300}); "
                "write each item as its chat template does"
            ) from error


def _without_weights(family: HfFamily) -> Any:
    """Build the model on the meta device, with embeddings that are a single zero on the CPU."""
    with torch.device("meta"):
        model = from_config(family.model_class, family.config, torch.float32)
    replace_forward(model.get_input_embeddings(), lambda token_ids: torch.zeros(*token_ids.shape, 1))
    return model.eval()


def _is_content(tensor: Tensor) -> bool:
    """Tell pixels and sound from sizes, masks and durations."""
    return tensor.is_floating_point() and tensor.dim() > 1


def _whole_inputs(token_ids: list[int], placed: list[PlacedMedia]) -> Arguments:
    """Join the items' inputs into those that the processor would make for the whole prompt, less content."""
    input_ids = torch.tensor([token_ids])
    whole = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    parts: dict[str, list[Tensor]] = {}
    for item in placed:
        for name, array in item.media.inputs.items():
            tensor = torch.from_numpy(array)
            if name in TOKEN_TYPES:
                types = whole.setdefault(name, torch.zeros_like(input_ids))
                end = item.start + len(item.media.token_ids)
                types[0, item.start : end] = tensor[0, _own_tokens(item)]
            elif name not in _TOKEN_INPUTS and not _is_content(tensor):
                parts.setdefault(name, []).append(torch.atleast_1d(tensor))
    for name, tensors in parts.items():
        whole[name] = _joined(tensors)
    return whole


def _own_tokens(item: PlacedMedia) -> slice:
    """Return where the item's tokens are in its `input_ids`, which may have marks or words around them."""
    media = item.media
    first_offset = media.embedding_offsets[0]
    processed_ids = media.inputs["input_ids"][0].tolist()
    start = processed_ids.index(media.token_ids[first_offset]) - first_offset
    return slice(start, start + len(media.token_ids))


def _joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate the items' `tensors`. Masks of unequal lengths are padded, as a processor does."""
    if tensors[0].dim() == 1:
        return torch.cat(tensors)
    width = max(tensor.shape[-1] for tensor in tensors)
    return torch.cat([F.pad(tensor, (0, width - tensor.shape[-1])) for tensor in tensors])
