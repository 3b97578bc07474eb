"""Qwen's vision towers: an image at its own size, whose patches merge into tokens."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, Tower, TowerLayout
from despina.engine.layers.transformer import AttentionInputs, Norm
from despina.engine.ops.interface import Ops
from despina.errors import LoadError

QWEN_TOWER_RENAMES = (
    (r"^(model\.)?visual\.", "encoder."),
    (r"^encoder\.patch_embed\.proj\.", "encoder.patch_embed."),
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


def deepstack_layers(config: Any) -> list[int]:
    """Return the tower's layers whose outputs go to the decoder's first layers. Qwen3.5 has none."""
    layers = list(config.deepstack_visual_indexes) if config.model_type.startswith("qwen3_vl") else []
    if layers != [layer for layer in range(config.depth) if layer in layers]:
        raise LoadError(f"`deepstack_visual_indexes` is {layers}, but must list the tower's layers in order")
    return layers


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


class Merger(nn.Module):
    """Turns neighbouring patches into one token. It normalises rows of `norm_size`: a patch, or a token."""

    def __init__(
        self, spec: DecoderSpec, ops: Ops, norm_size: int, token_size: int, output_size: int
    ) -> None:
        super().__init__()
        self._sizes = (norm_size, token_size)
        self.ln_q = Norm(norm_size, spec, ops)
        self.mlp = nn.Sequential(
            Linear(token_size, token_size, bias=True), nn.GELU(), Linear(token_size, output_size, bias=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.ln_q(x.view(-1, self._sizes[0]))[0].view(-1, self._sizes[1]))


class QwenEncoder(Encoder):
    host_inputs = ("grid", "window_lengths")
    has_patch_bias = False

    def __init__(self, config: Any, spec: DecoderSpec, ops: Ops, output_size: int) -> None:
        super().__init__(spec)
        self.num_frames = config.temporal_patch_size
        self.token_size = spec.hidden_size * config.spatial_merge_size**2
        self.patch_embed = Linear(
            3 * self.num_frames * config.patch_size**2, spec.hidden_size, self.has_patch_bias
        )
        self.rotation = RotaryEmbedding(spec.rotary)
        self.tower = Tower(spec, ops)
        self.merger = Merger(spec, ops, spec.hidden_size, self.token_size, output_size)

    def layout(self, inputs: Inputs) -> TowerLayout:
        lengths = np.array([len(one["pixel_values"]) for one in inputs])
        if not self.tower.spec.sliding_layers:
            return TowerLayout(lengths)
        return TowerLayout(lengths, np.concatenate([one["window_lengths"] for one in inputs]))

    def forward(
        self, attention: AttentionInputs, pixel_values: Tensor, coordinates: Tensor, moves: Tensor, **_: Any
    ) -> Layers:
        (x,) = yield from self.tower(
            self.embed(pixel_values), attention, self.rotation.of_coordinates(coordinates)
        )
        return self.merger(x).index_select(0, torch.arange(len(moves), device=moves.device) + moves)

    def embed(self, pixel_values: Tensor) -> Tensor:
        """Embed [patches, 3, frames, pixels], or an image's [patches, 3, pixels] as equal frames."""
        frames = pixel_values if pixel_values.dim() == 4 else pixel_values[:, :, None]
        return self.patch_embed(frames.expand(-1, -1, self.num_frames, -1).flatten(1))


class Qwen3Encoder(QwenEncoder):
    """Adds learned positions. Each row is a token's embedding, and then its deep-stack features."""

    has_patch_bias = True

    def __init__(self, config: Any, spec: DecoderSpec, ops: Ops, output_size: int) -> None:
        super().__init__(config, spec, ops, output_size)
        self._merge_size = config.spatial_merge_size
        indices = deepstack_layers(config)
        self._depths = [spec.num_layers, *(index + 1 for index in indices)]
        self.pos_embed = nn.Embedding(config.num_position_embeddings, spec.hidden_size)
        self.deepstack_merger_list = nn.ModuleList(
            Merger(spec, ops, self.token_size, self.token_size, output_size) for _ in indices
        )

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the square table of positions over an image of `rows` x `columns` tokens."""
        table = self.pos_embed.weight.float()
        merge = self._merge_size
        square = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None]
        grid = F.interpolate(square, (rows * merge, columns * merge), mode="bilinear", align_corners=True)
        return grid.reshape(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0).flatten(0, 3)

    def forward(  # type: ignore[override]
        self,
        attention: AttentionInputs,
        pixel_values: Tensor,
        coordinates: Tensor,
        grid: list[list[int]],
        **_: Any,
    ) -> Layers:
        x = self.embed(pixel_values)
        x += torch.cat([self._positions(*sizes) for sizes in grid]).to(x.dtype)
        states = yield from self.tower(x, attention, self.rotation.of_coordinates(coordinates), self._depths)
        mergers = [self.merger, *self.deepstack_merger_list]
        return torch.cat([merger(state) for merger, state in zip(mergers, states, strict=True)], dim=1)
