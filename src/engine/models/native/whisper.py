"""Whisper: each decoder layer cross-attends to the encoding of one window of audio."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import DecoderSpec, activation_named
from despina.engine.layers.tower import Encoder, Layers
from despina.engine.layers.transformer import AttentionInputs
from despina.engine.models.media_family import AudioFamily
from despina.engine.models.native.audio_tower import (
    WHISPER_RENAMES,
    AudioEncoder,
    audio_tower_spec,
    with_key_bias,
)
from despina.engine.models.processed_media import Options, PlacedMedia, ProcessedMedia
from despina.engine.ops.interface import NormStyle, Ops
from despina.engine.request import CrossAttention, CrossView, MediaItem, Prompt


class _Encoder(AudioEncoder):
    def __init__(self, config: Any, ops: Ops) -> None:
        super().__init__(config, ops)
        self.fixed_rows = config.max_source_positions
        num_frames = 2 * self.fixed_rows  # the second convolution halves them
        self.fixed_input = ("input_features", (config.num_mel_bins, num_frames))

    def forward(self, attention: AttentionInputs, input_features: Tensor) -> Layers:
        (x,) = yield from self.tower(self.embed_frames(input_features), attention)
        return self.layer_norm(x)


class Whisper(AudioFamily):
    """A prompt has one window of audio. transcription/ cuts a recording into them, and writes the prompts."""

    transcribes = True
    weight_renames = (
        (r"^model\.", ""),
        (r"^proj_out\.", "decoder.lm_head."),
        (r"^decoder\.layer_norm\.", "decoder.norm."),
        (r"\.encoder_attn_layer_norm\.", ".cross_attn_layernorm."),
        (r"\.encoder_attn\.", ".cross_attn."),
        *WHISPER_RENAMES,
    )

    def decoder_spec(self) -> DecoderSpec:
        config = self.config
        return DecoderSpec(
            vocab_size=config.vocab_size,
            max_positions=config.max_target_positions,
            num_layers=config.decoder_layers,
            hidden_size=config.d_model,
            mlp_size=config.decoder_ffn_dim,
            num_heads=config.decoder_attention_heads,
            num_kv_heads=config.decoder_attention_heads,
            head_size=config.d_model // config.decoder_attention_heads,
            rotary=Rotary(()),
            learned_positions=True,
            norm_style=NormStyle(1e-5, centred=True),
            activation=activation_named(config.activation_function),
            gated_mlp=False,
            tied_head=config.tie_word_embeddings,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            cross_attention_in_each_layer=True,
        )

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name.endswith(".k_proj.weight"):
            return with_key_bias(name, weight)
        return super().convert_weight(name, weight)

    def process(self, samples: np.ndarray, options: Options) -> ProcessedMedia:
        extractor = self.processor.feature_extractor
        output = extractor(samples, sampling_rate=self.sample_rate, return_tensors="np")
        inputs = {"input_features": output["input_features"]}
        # No token stands for the audio. This one only keeps an audio-only prompt from being empty.
        token_ids = [self.config.decoder_start_token_id]
        return ProcessedMedia(token_ids, np.arange(0), inputs)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        (window,) = placed
        num_keys = self.config.max_source_positions
        key_indices = np.arange(num_keys)
        item = MediaItem(window.key, window.media.inputs, key_indices)
        view = CrossView(position=0, key_start=0, key_end=num_keys)
        cross = CrossAttention([item], [view])
        return Prompt(token_ids, cross=cross)

    def tower_spec(self) -> DecoderSpec:
        return audio_tower_spec(self.config)

    def build_encoder(self, ops: Ops) -> Encoder:
        return _Encoder(self.config, ops)
