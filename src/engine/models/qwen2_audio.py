"""Qwen2-Audio: a Whisper-style tower, whose output stands in a Qwen2 decoder's prompt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen2_audio.modeling_qwen2_audio import (
    Qwen2AudioEncoder,
    Qwen2AudioMultiModalProjector,
)

from despina.engine.models.llama import llama_spec
from despina.engine.models.media_family import AudioFamily, Options, ProcessedMedia
from despina.engine.models.spec import DecoderSpec
from despina.errors import InvalidRequest


class _Encoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.audio_tower = Qwen2AudioEncoder(config.audio_config)
        self.multi_modal_projector = Qwen2AudioMultiModalProjector(config)

    def forward(self, input_features: Tensor, is_padding: Tensor, kept_rows: Tensor) -> Tensor:
        mask = input_features.new_zeros(len(is_padding)).masked_fill(
            is_padding, torch.finfo(input_features.dtype).min
        )
        mask = mask.expand(1, 1, len(mask), -1)
        return self.multi_modal_projector(
            self.audio_tower(input_features, mask).last_hidden_state[0, kept_rows]
        )


class Qwen2Audio(AudioFamily):
    user_turn = "<|im_start|>user\n"

    def decoder_spec(self) -> DecoderSpec:
        return llama_spec(self.config.text_config)

    def markers(self, count: int) -> str:
        clip = self.processor.audio_bos_token + self.marker + self.processor.audio_eos_token
        return "".join(f"Audio {number}: {clip}\n" for number in range(1, count + 1))

    def process(self, samples: np.ndarray, options: Options) -> ProcessedMedia:
        output = self.processor.feature_extractor(
            samples,
            sampling_rate=self.sample_rate,
            padding="max_length",
            return_attention_mask=True,
            return_tensors="np",
        )
        # The tower's second convolution halves the frames, and its pooling halves them again.
        num_positions = (int(output["attention_mask"].sum()) + 1) // 2
        if not (num_tokens := num_positions // 2):
            raise InvalidRequest(
                f"the audio lasts {len(samples) / self.sample_rate:.3f} s, too short for one token"
            )
        inputs = {
            "input_features": output["input_features"],
            "is_padding": np.arange(self.config.audio_config.max_source_positions) >= num_positions,
            "kept_rows": np.arange(num_tokens),
        }
        return ProcessedMedia([self.processor.audio_token_id] * num_tokens, np.arange(num_tokens), inputs)

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.config)
