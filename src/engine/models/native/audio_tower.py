"""Whisper's audio tower, which Qwen2-Audio has too."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Tower, tower_spec
from despina.engine.ops.interface import Ops

# For the layers of the tower and of Whisper's decoder.
WHISPER_RENAMES = (
    (r"^encoder\.layers\.", "encoder.tower.layers."),
    (r"\.self_attn_layer_norm\.", ".input_layernorm."),
    (r"\.final_layer_norm\.", ".post_attention_layernorm."),
    (r"\.out_proj\.", ".o_proj."),
    (r"\.fc1\.", ".mlp.up_proj."),
    (r"\.fc2\.", ".mlp.down_proj."),
)
_KERNEL_SIZE = 3


def audio_tower_spec(config: Any) -> DecoderSpec:
    sizes = (config.encoder_layers, config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim)
    return tower_spec(*sizes, config.activation_function)


def with_key_bias(name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
    """Return `weight` and a zero bias. Whisper's k_proj has none, but is fused with v_proj, which has one."""
    return [(name, weight), (name.replace(".weight", ".bias"), torch.zeros(len(weight)))]


def _convolve(linear: Linear, frames: Tensor, stride: int) -> Tensor:
    """Apply a 1-D convolution and GELU to [clips, frames, channels], as a matrix product."""
    return F.gelu(linear(F.pad(frames, (0, 0, 1, 1)).unfold(1, _KERNEL_SIZE, stride).flatten(2)))


class AudioEncoder(Encoder):
    def __init__(self, config: Any, ops: Ops) -> None:
        super().__init__(spec := audio_tower_spec(config))
        self.conv1 = Linear(_KERNEL_SIZE * config.num_mel_bins, spec.hidden_size, bias=True)
        self.conv2 = Linear(_KERNEL_SIZE * spec.hidden_size, spec.hidden_size, bias=True)
        self.embed_positions = nn.Embedding(config.max_source_positions, spec.hidden_size)
        self.tower = Tower(spec, ops)
        self.layer_norm = nn.LayerNorm(spec.hidden_size)

    def embed_frames(self, input_features: Tensor) -> Tensor:
        """Embed `input_features` [clips, mel bins, frames] as [clips * frames / 2, hidden]."""
        x = _convolve(self.conv2, _convolve(self.conv1, input_features.mT, stride=1), stride=2)
        return (x + self.embed_positions.weight).flatten(0, 1)
