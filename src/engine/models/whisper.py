"""Whisper: each decoder layer attends to the encoding of one window of sound."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from despina.engine.core.request import CrossAttention, CrossView, MediaItem, Prompt
from despina.engine.models.media_family import AudioFamily, Options, PlacedMedia, ProcessedMedia
from despina.engine.models.rotary import Rotary
from despina.engine.models.spec import DecoderSpec, activation_named
from despina.engine.ops.interface import NormStyle


class _Encoder(WhisperEncoder):
    stacks = True

    def forward(self, input_features: Tensor) -> Tensor:
        return super().forward(input_features).last_hidden_state.flatten(0, 1)


class Whisper(AudioFamily):
    transcribes = True
    weight_renames = (
        (r"^model\.", ""),
        (r"^proj_out\.", "decoder.lm_head."),
        (r"^decoder\.layer_norm\.", "decoder.norm."),
        (r"^(decoder\..*)\.self_attn_layer_norm\.", r"\1.input_layernorm."),
        (r"^(decoder\..*)\.encoder_attn_layer_norm\.", r"\1.cross_attn_layernorm."),
        (r"^(decoder\..*)\.final_layer_norm\.", r"\1.post_attention_layernorm."),
        (r"^(decoder\..*)\.encoder_attn\.", r"\1.cross_attn."),
        (r"^(decoder\..*)\.out_proj\.", r"\1.o_proj."),
        (r"^(decoder\..*)\.fc1\.", r"\1.mlp.up_proj."),
        (r"^(decoder\..*)\.fc2\.", r"\1.mlp.down_proj."),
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
        """Keys have no bias, but share a fused projection with values, which do."""
        if name.startswith("decoder.") and name.endswith(".k_proj.weight"):
            return [(name, weight), (name.replace(".weight", ".bias"), torch.zeros(len(weight)))]
        return [(name, weight)]

    def process(self, samples: np.ndarray, options: Options) -> ProcessedMedia:
        output = self.processor.feature_extractor(
            samples, sampling_rate=self.sample_rate, return_tensors="np"
        )
        # No token stands for the sound. This one only keeps a prompt of nothing else from being empty.
        return ProcessedMedia(
            [self.config.decoder_start_token_id], np.arange(0), {"input_features": output["input_features"]}
        )

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        ((key, _, media),), num_keys = placed, self.config.max_source_positions
        cross = CrossAttention(
            [MediaItem(key, media.inputs, np.arange(num_keys))], [CrossView(0, 0, num_keys)]
        )
        return Prompt(token_ids, cross=cross)

    def build_encoder(self) -> nn.Module:
        return _Encoder(self.config)
