"""Gemma 4 with images, video and, where the checkpoint takes it, audio.

Its processor and its towers are always transformers'. Its language model is ours, or transformers' too.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from despina.engine.config.settings import Modality
from despina.engine.layers.gemma4 import Gemma4Decoder, Gemma4Spec
from despina.engine.layers.tower import Encoder
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.native.gemma4 import convert_gemma4_weight, gemma4_spec
from despina.engine.models.processed_media import PlacedMedia
from despina.engine.models.transformers.audio import HfAudioFamily
from despina.engine.models.transformers.media import HfVisionFamily
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.ops.interface import Ops
from despina.engine.request import Prompt, Span


class _Gemma4Media(HfVisionFamily):
    """Gemma 4's prompts, whichever back end runs its language model."""

    @cached_property
    def modalities(self) -> dict[Modality, MediaFamily]:
        families: dict[Modality, MediaFamily] = {}
        if self.config.vision_config:
            families["image"] = self
        if self.config.audio_config:
            families["audio"] = HfAudioFamily(self.checkpoint)
        return families

    @property
    def embedded_as(self) -> tuple[tuple[int, int], ...]:
        """Each placeholder, with the padding token. That stands in where no item does, as in an output."""
        pairs = []
        for modality in ("image", "audio", "video"):
            token_id = getattr(self.config, f"{modality}_token_id")
            if token_id is not None:
                pairs.append((token_id, self.config.text_config.pad_token_id))
        return tuple(pairs)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        """In the larger models, a picture's tokens also see its later ones, in the layers with a window."""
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


class Gemma4(_Gemma4Media):
    """Our decoder, behind transformers' towers."""

    backend_name = "native"
    decoder_class = Gemma4Decoder
    weight_renames = MediaFamily.weight_renames

    def decoder_spec(self) -> Gemma4Spec:  # type: ignore[override]
        spec = gemma4_spec(self.config.text_config, self.config.tie_word_embeddings)
        return replace(spec, embedded_as=self.embedded_as)

    def build_encoder(self, ops: Ops) -> Encoder:
        from despina.engine.models.transformers.gemma4_towers import TowerEncoder

        return TowerEncoder(self.config)

    def convert_weight(self, name: str, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        if name.startswith("encoder."):
            return [(name, weight)]
        return convert_gemma4_weight(name, weight, self.config.text_config)


class Gemma4Unified(Gemma4):
    """The layout of Gemma 4 12B, which has projections in place of towers."""

    weight_renames = (
        *Gemma4.weight_renames,
        (r"^encoder\.embed_vision\.(?=embedding_projection)", "encoder.embed_vision.multimodal_embedder."),
        (r"^encoder\.vision_embedder\.", "encoder.embed_vision."),
    )

    def build_encoder(self, ops: Ops) -> Encoder:
        from despina.engine.models.transformers.gemma4_towers import UnifiedEncoder

        return UnifiedEncoder(self.config)


class HfGemma4(_Gemma4Media):
    """The whole model in transformers' code."""

    def decoder_spec(self) -> HfSpec:
        spec = super().decoder_spec()
        text_config = self.config.text_config
        # Each of the last layers reads the KV of the latest layer of its kind that keeps any.
        num_keeping = len(spec.layers) - text_config.num_kv_shared_layers
        layers = list(spec.layers[:num_keeping])
        latest = {layer.spec: index for index, layer in enumerate(layers)}
        for layer in spec.layers[num_keeping:]:
            layers.append(layer._replace(shares=latest.get(layer.spec)))
        return replace(spec, overflows_float16=True, embedded_as=self.embedded_as, layers=tuple(layers))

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
