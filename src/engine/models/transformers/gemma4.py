"""Gemma 4 in transformers' code, with images, video and, where the checkpoint has that tower, audio."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from despina.engine.config.settings import Modality
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.models.transformers.media import HfAudioFamily, HfVisionFamily
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.request import Prompt, Span


class Gemma4(HfVisionFamily):
    @cached_property
    def modalities(self) -> dict[Modality, MediaFamily]:
        families: dict[Modality, MediaFamily] = {"image": self} if self.config.vision_config else {}
        return families | ({"audio": HfAudioFamily(self.checkpoint)} if self.config.audio_config else {})

    def decoder_spec(self) -> HfSpec:
        spec = super().decoder_spec()
        num_sharing = self.config.text_config.num_kv_shared_layers
        own = spec.layers[: len(spec.layers) - num_sharing]
        last = {layer.spec: index for index, layer in enumerate(own)}
        sharing = (layer._replace(shares=last.get(layer.spec)) for layer in spec.layers[len(own) :])
        # A placeholder that stands for no item, as when the model writes one, counts as padding.
        token_ids = (getattr(self.config, f"{kind}_token_id") for kind in ("image", "audio", "video"))
        pairs = tuple((one, self.config.text_config.pad_token_id) for one in token_ids if one is not None)
        return replace(spec, overflows_float16=True, embedded_as=pairs, layers=(*own, *sharing))

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """In the larger models' sliding-window layers, a picture's tokens also see its later ones."""
        prompt = super().assemble(token_ids, placed)
        if self.config.text_config.use_bidirectional_attention != "vision":
            return prompt
        is_seen = np.zeros(len(token_ids) + 1, bool)
        for item in prompt.media:
            is_seen[item.positions] = token_ids[item.positions[0]] != self.config.audio_token_id
        spans = [
            Span(*ends) for ends in np.flatnonzero(np.diff(is_seen, prepend=False)).reshape(-1, 2).tolist()
        ]
        return replace(prompt, bidirectional_spans=spans, spans_need_window=True)

    def handles(self, name: str, value: Any, input_ids: torch.Tensor) -> bool:
        if name != "attention_mask":
            return name == "per_layer_inputs"  # which the model looks up from a step's tokens
        is_seen = (input_ids == self.media_token_id) | (input_ids == self.config.video_token_id)
        keys = torch.arange(len(input_ids), device=input_ids.device)
        frames = (~is_seen).cumsum(0)
        ages = keys[:, None] - keys
        in_one_frame = is_seen[:, None] & is_seen & (frames[:, None] == frames)
        in_window = ((ages >= 0) | in_one_frame) & (ages < self.config.text_config.sliding_window)
        seen = {"full_attention": ages >= 0, "sliding_attention": in_window}
        return all(torch.equal(mask[0, 0] == 0, seen[kind]) for kind, mask in value.items())
