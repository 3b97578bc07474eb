"""Qwen2-Audio: a Whisper-style tower, whose output is embedded in a Qwen2 decoder's prompt."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, TowerLayout
from despina.engine.layers.transformer import AttentionInputs
from despina.engine.models.media_family import AudioFamily
from despina.engine.models.native.audio_tower import (
    WHISPER_RENAMES,
    AudioEncoder,
    audio_tower_spec,
    with_key_bias,
)
from despina.engine.models.native.llama import llama_spec
from despina.engine.models.processed_media import Options, ProcessedMedia
from despina.engine.ops.interface import Ops
from despina.errors import InvalidRequest

_TOWER_RENAMES = (
    (r"^encoder\.audio_tower\.", "encoder."),
    *WHISPER_RENAMES,
)


class _Encoder(AudioEncoder):
    """The audio encoder. Its layers skip a clip's padding, to which no row attends."""

    host_inputs = ("length",)

    def __init__(self, config: Any, ops: Ops) -> None:
        from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioMultiModalProjector

        super().__init__(config.audio_config, ops)
        self.multi_modal_projector = Qwen2AudioMultiModalProjector(config)

    def layout(self, inputs: Inputs) -> TowerLayout:
        lengths = [item["length"] for item in inputs]
        return TowerLayout(np.concatenate(lengths))

    def forward(self, attention: AttentionInputs, input_features: Tensor, length: list[int]) -> Layers:
        clips = self.embed_frames(input_features).chunk(len(length))
        unpadded = []
        for clip, num_rows in zip(clips, length, strict=True):
            unpadded.append(clip[:num_rows])
        x = torch.cat(unpadded)
        (x,) = yield from self.tower(x, attention)
        # Each pair of a clip's rows is averaged into one token. An odd last row is dropped.
        paired_rows = []
        for clip in x.split(length):
            num_pairs = len(clip) // 2
            paired_rows.append(clip[: 2 * num_pairs])
        x = torch.cat(paired_rows)
        pairs = x.unflatten(0, (-1, 2))
        x = self.layer_norm(pairs.mean(dim=1))
        return self.multi_modal_projector(x)


class Qwen2Audio(AudioFamily):
    """A clip takes a token for each 40 ms of its length, up to the tower's 30 seconds."""

    weight_renames = AudioFamily.weight_renames + _TOWER_RENAMES
    user_prefix = "<|im_start|>user\n"

    def decoder_spec(self) -> DecoderSpec:
        return llama_spec(self.config.text_config)

    def placeholders(self, count: int) -> str:
        clip = self.processor.audio_bos_token + self.placeholder + self.processor.audio_eos_token
        numbers = range(1, count + 1)
        return "".join(f"Audio {number}: {clip}\n" for number in numbers)

    def process(self, samples: np.ndarray, options: Options) -> ProcessedMedia:
        output = self.processor.feature_extractor(
            samples,
            sampling_rate=self.sample_rate,
            padding="max_length",
            return_attention_mask=True,
            return_tensors="np",
        )
        # The tower's second convolution halves the frames, and its pooling halves them again.
        num_frames = int(output["attention_mask"].sum())
        num_positions = (num_frames + 1) // 2
        num_tokens = num_positions // 2
        if not num_tokens:
            seconds = len(samples) / self.sample_rate
            raise InvalidRequest(f"the audio lasts {seconds:.3f} s, too short for one token")
        inputs = {
            "input_features": output["input_features"],
            "length": np.array([num_positions]),
        }
        token_ids = [self.processor.audio_token_id] * num_tokens
        return ProcessedMedia(token_ids, np.arange(num_tokens), inputs)

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.startswith("encoder.") and name.endswith(".k_proj.weight"):
            return with_key_bias(name, weight)
        return super().convert_weight(name, weight)

    def tower_spec(self) -> DecoderSpec:
        return audio_tower_spec(self.config.audio_config)

    def build_encoder(self, ops: Ops) -> Encoder:
        return _Encoder(self.config, ops)
