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
    """Build the tower's spec from the config of Whisper, or of Qwen2-Audio's encoder."""
    return tower_spec(
        num_layers=config.encoder_layers,
        hidden_size=config.d_model,
        num_heads=config.encoder_attention_heads,
        mlp_size=config.encoder_ffn_dim,
        activation=config.activation_function,
    )


def with_key_bias(name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
    """Return `weight` and a zero bias. Whisper's k_proj has none, but is fused with v_proj, which has one."""
    bias_name = name.replace(".weight", ".bias")
    bias = torch.zeros(len(weight))
    return [(name, weight), (bias_name, bias)]


def _convolve(linear: Linear, frames: Tensor, stride: int) -> Tensor:
    """Apply a 1-D convolution and GELU to [clips, frames, channels], as a matrix product."""
    x = F.pad(frames, (0, 0, 1, 1))
    x = x.unfold(1, _KERNEL_SIZE, stride).flatten(2)
    x = linear(x)
    return F.gelu(x)


class AudioEncoder(Encoder):
    """Two convolutions over log-mel frames, learned positions and a tower. A subclass adds `forward`."""

    def __init__(self, config: Any, ops: Ops) -> None:
        spec = audio_tower_spec(config)
        super().__init__(spec)
        width = spec.hidden_size
        self.conv1 = Linear(_KERNEL_SIZE * config.num_mel_bins, width, bias=True)
        self.conv2 = Linear(_KERNEL_SIZE * width, width, bias=True)
        self.embed_positions = nn.Embedding(config.max_source_positions, spec.hidden_size)
        self.tower = Tower(spec, ops)
        self.layer_norm = nn.LayerNorm(spec.hidden_size)

    def embed_frames(self, input_features: Tensor) -> Tensor:
        """Embed `input_features` [clips, mel bins, frames] as [clips * frames / 2, hidden]."""
        x = _convolve(self.conv1, input_features.mT, stride=1)
        x = _convolve(self.conv2, x, stride=2)
        x = x + self.embed_positions.weight
        return x.flatten(0, 1)
