"""Gemma 4 in transformers' code, with images, video and, where the checkpoint has that tower, audio."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from despina.engine.config.settings import Modality
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.models.transformers.audio import HfAudioFamily
from despina.engine.models.transformers.media import HfVisionFamily
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.request import Prompt, Span


class Gemma4(HfVisionFamily):
    """Gemma 4. Its last layers may share KV, and in the larger models a picture's tokens see each other."""

    @cached_property
    def modalities(self) -> dict[Modality, MediaFamily]:
        families: dict[Modality, MediaFamily] = {}
        if self.config.vision_config:
            families["image"] = self
        if self.config.audio_config:
            families["audio"] = HfAudioFamily(self.checkpoint)
        return families

    def decoder_spec(self) -> HfSpec:
        spec = super().decoder_spec()
        text_config = self.config.text_config
        # Each of the last layers reads the KV of the latest layer of its kind that keeps any.
        num_keeping = len(spec.layers) - text_config.num_kv_shared_layers
        layers = list(spec.layers[:num_keeping])
        latest = {layer.spec: index for index, layer in enumerate(layers)}
        for layer in spec.layers[num_keeping:]:
            layers.append(layer._replace(shares=latest.get(layer.spec)))
        # A placeholder that stands for no item, as when the model writes one, counts as padding.
        embedded_as = []
        for modality in ("image", "audio", "video"):
            token_id = getattr(self.config, f"{modality}_token_id")
            if token_id is not None:
                embedded_as.append((token_id, text_config.pad_token_id))
        return replace(spec, overflows_float16=True, embedded_as=tuple(embedded_as), layers=tuple(layers))

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """In the larger models' sliding-window layers, a picture's tokens also see its later ones."""
        prompt = super().assemble(token_ids, placed)
        if self.config.text_config.use_bidirectional_attention != "vision":
            return prompt
        in_picture = np.zeros(len(token_ids) + 1, bool)  # the extra place ends a picture that comes last
        for item in prompt.media:
            placeholder_id = token_ids[item.positions[0]]
            in_picture[item.positions] = placeholder_id != self.config.audio_token_id
        edges = np.flatnonzero(np.diff(in_picture, prepend=False))
        starts_and_ends = edges.reshape(-1, 2).tolist()
        spans = [Span(start, end) for start, end in starts_and_ends]
        return replace(prompt, bidirectional_spans=spans, spans_need_window=True)

    def handles(self, name: str, value: Any, input_ids: torch.Tensor) -> bool:
        if name == "per_layer_inputs":  # which the model looks up from a step's tokens
            return True
        if name != "attention_mask":
            return False
        seen = self._seen_keys(input_ids)
        for layer_type, mask in value.items():
            seen_in_model = mask[0, 0] == 0
            if not seen_in_model.equal(seen[layer_type]):
                return False
        return True

    def _seen_keys(self, token_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return which keys the engine shows each query of a prompt, by the type of the layer."""
        in_picture = (token_ids == self.media_token_id) | (token_ids == self.config.video_token_id)
        picture_numbers = (~in_picture).cumsum(0)  # equal within a run of a picture's tokens
        has_same_number = picture_numbers[:, None] == picture_numbers
        in_same_picture = in_picture[:, None] & in_picture & has_same_number
        positions = torch.arange(len(token_ids), device=token_ids.device)
        ages = positions[:, None] - positions
        is_earlier = ages >= 0
        in_window = ages < self.config.text_config.sliding_window
        return {"full_attention": is_earlier, "sliding_attention": (is_earlier | in_same_picture) & in_window}
