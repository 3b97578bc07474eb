"""The vision tower of Qwen2-VL and Qwen2.5-VL: an image at its own size, whose patches merge into tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, Tower, TowerLayout
from despina.engine.layers.transformer import AttentionInputs, Norm
from despina.engine.ops.interface import Ops

QWEN_TOWER_RENAMES = (
    (r"^(model\.)?visual\.", "encoder."),
    (r"^encoder\.patch_embed\.proj\.", "encoder.patch_embed."),
    (r"^encoder\.merger\.", "encoder."),
    (r"^encoder\.blocks\.", "encoder.tower.layers."),
    (r"\.norm1\.", ".input_layernorm."),
    (r"\.norm2\.", ".post_attention_layernorm."),
    (r"\.attn\.proj\.", ".self_attn.o_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"\.fc1\.", ".up_proj."),
    (r"\.fc2\.", ".down_proj."),
)


def qwen_rotary(config: Any, hidden_size: int) -> Rotary:
    half = hidden_size // config.num_heads // 2
    exponents = np.arange(0, half, 2) / half
    return Rotary.axial(config.rope_parameters["rope_theta"], exponents, exponents)


def arrange_patches(
    rows: int, columns: int, merge_size: int, window_size: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sort an image of `rows` x `columns` tokens by window, so that each window's patches lie together.

    `window_size` is in tokens. Returns the tokens' new order, and the encoder's inputs that describe it.
    """
    grid = np.indices((rows, columns), np.int32).reshape(2, -1).T
    windows = grid[:, 0] // window_size * columns + grid[:, 1] // window_size
    order = np.argsort(windows, kind="stable")
    within_token = np.indices((merge_size, merge_size), np.int32).reshape(2, -1).T
    return order, {
        "grid": np.array([[rows, columns]]),
        "window_lengths": np.unique(windows, return_counts=True)[1] * merge_size**2,
        "coordinates": (merge_size * grid[order, None] + within_token).reshape(-1, 2),
        # How far sorting has moved each token. Unlike an index, that holds when images are concatenated.
        "moves": np.argsort(order) - np.arange(len(order)),
    }


class QwenEncoder(Encoder):
    host_inputs = ("grid", "window_lengths")

    def __init__(self, config: Any, spec: DecoderSpec, ops: Ops, output_size: int) -> None:
        super().__init__(spec)
        self.num_frames = config.temporal_patch_size
        self.token_size = spec.hidden_size * config.spatial_merge_size**2
        self.patch_embed = Linear(3 * self.num_frames * config.patch_size**2, spec.hidden_size, bias=False)
        self.rotation = RotaryEmbedding(spec.rotary)
        self.tower = Tower(spec, ops)
        self.ln_q = Norm(spec.hidden_size, spec, ops)
        self.mlp = nn.Sequential(
            Linear(self.token_size, self.token_size, bias=True),
            nn.GELU(),
            Linear(self.token_size, output_size, bias=True),
        )

    def layout(self, inputs: Inputs) -> TowerLayout:
        lengths = np.array([len(one["pixel_values"]) for one in inputs])
        if not self.tower.spec.sliding_layers:
            return TowerLayout(lengths)
        return TowerLayout(lengths, np.concatenate([one["window_lengths"] for one in inputs]))

    def forward(
        self, attention: AttentionInputs, pixel_values: Tensor, coordinates: Tensor, moves: Tensor, **_: Any
    ) -> Layers:
        # [patches, 3, pixels]. To the tower, an image is a clip of equal frames.
        x = self.patch_embed(pixel_values[:, :, None].expand(-1, -1, self.num_frames, -1).flatten(1))
        (x,) = yield from self.tower(x, attention, self.rotation.of_coordinates(coordinates))
        tokens = self.mlp(self.ln_q(x)[0].view(-1, self.token_size))
        return tokens.index_select(0, torch.arange(len(moves), device=moves.device) + moves)
