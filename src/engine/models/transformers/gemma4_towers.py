"""The encoders of Gemma 4's images, video and audio. They are transformers' modules, before our decoder."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.gemma4 import modeling_gemma4

from despina.engine.layers.tower import Encoder, Inputs, Layers, TowerLayout
from despina.engine.models.transformers.compat import from_config
from despina.engine.models.transformers.model import stand_in_for_packed_weights

_MANY_ROWS = 1 << 15  # so that each item is encoded alone: their inputs need not concatenate
_PADDING = -1  # as a patch's position


class _Gemma4Encoder(Encoder, ABC):
    """Takes all that the processor has made of one item."""

    kernel_obstacle = "it is in transformers' code"

    def layout(self, inputs: Inputs) -> TowerLayout:
        return TowerLayout(np.full(len(inputs), _MANY_ROWS))

    def forward(self, attention: None, **inputs: Tensor) -> Layers:
        stand_in_for_packed_weights(self, like=next(filter(torch.is_floating_point, inputs.values())))
        if "input_features" in inputs:
            rows = self.encode_audio(inputs["input_features"], inputs["input_features_mask"])
        elif "pixel_values_videos" in inputs:
            frames = inputs["pixel_values_videos"].flatten(0, -3)
            rows = self.encode_pictures(frames, inputs["video_position_ids"].flatten(0, -3))
        else:
            rows = self.encode_pictures(inputs["pixel_values"], inputs["image_position_ids"])
        yield
        return rows

    @abstractmethod
    def encode_pictures(self, patches: Tensor, positions: Tensor) -> Tensor:
        """Return the embeddings of padded `patches` [pictures, patches, size], without the padding's."""

    @abstractmethod
    def encode_audio(self, features: Tensor, is_sound: Tensor) -> Tensor:
        """Return the embeddings of padded `features` [1, frames, size], without the padding's."""


class TowerEncoder(_Gemma4Encoder):
    """A tower and a projection for each modality."""

    def __init__(self, config: Any) -> None:
        super().__init__(None)
        dtype = torch.get_default_dtype()
        projection = modeling_gemma4.Gemma4MultimodalEmbedder
        if config.vision_config:
            self.vision_tower = from_config(modeling_gemma4.Gemma4VisionModel, config.vision_config, dtype)
            self.embed_vision = projection(config.vision_config, config.text_config)
            if config.vision_config.standardize:  # random weights leave buffers as they are
                self.vision_tower.std_bias.zero_()
                self.vision_tower.std_scale.fill_(1)
        if config.audio_config:
            self.audio_tower = from_config(modeling_gemma4.Gemma4AudioModel, config.audio_config, dtype)
            self.embed_audio = projection(config.audio_config, config.text_config)

    def layer_stacks(self) -> list[nn.Module]:
        return [module for path, module in self.named_modules() if path.endswith(".layers")]

    def encode_pictures(self, patches: Tensor, positions: Tensor) -> Tensor:
        output = self.vision_tower(pixel_values=patches, pixel_position_ids=positions, return_dict=True)
        return self.embed_vision(output.last_hidden_state)

    def encode_audio(self, features: Tensor, is_sound: Tensor) -> Tensor:
        output = self.audio_tower(features, is_sound, return_dict=True)
        return self.embed_audio(output.last_hidden_state[output.attention_mask])


class UnifiedEncoder(_Gemma4Encoder):
    """The unified layout has no towers. It projects patches and samples straight to the decoder."""

    def __init__(self, config: Any) -> None:
        # Only here, since an older transformers may lack it.
        from transformers.models.gemma4_unified import modeling_gemma4_unified as modeling

        super().__init__(None)
        if config.vision_config:
            self.embed_vision = modeling.Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)
        if config.audio_config:
            self.embed_audio = modeling.Gemma4UnifiedMultimodalEmbedder(
                config.audio_config, config.text_config
            )

    def encode_pictures(self, patches: Tensor, positions: Tensor) -> Tensor:
        is_picture = (positions != _PADDING).all(dim=-1)
        output = self.embed_vision(patches, positions, return_dict=True)
        return output.pooler_output[is_picture]

    def encode_audio(self, features: Tensor, is_sound: Tensor) -> Tensor:
        return self.embed_audio(features[is_sound])
