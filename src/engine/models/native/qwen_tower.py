"""Qwen's vision towers: an image at its own size, whose patches merge into tokens."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.linear import Linear
from despina.engine.layers.pixels import grid_coordinates
from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.tower import Encoder, Inputs, Layers, Tower, TowerLayout, patch_counts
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
    """Build the tower's 2-D RoPE, in which rows and columns have the same frequencies."""
    half = hidden_size // config.num_heads // 2
    exponents = np.arange(0, half, 2) / half
    return Rotary.axial(config.rope_parameters["rope_theta"], exponents, exponents)


def deepstack_layers(config: Any) -> list[int]:
    """Return the tower's layers whose outputs go to the decoder's first layers. Qwen3.5 has none."""
    if not config.model_type.startswith("qwen3_vl"):
        return []
    layers = list(config.deepstack_visual_indexes)
    in_order = [layer for layer in range(config.depth) if layer in layers]
    if layers != in_order:
        raise LoadError(f"`deepstack_visual_indexes` is {layers}, but must list the tower's layers in order")
    return layers


def arrange_patches(
    patch_rows: int,
    patch_columns: int,
    merge_size: int,
    window_size: int | None,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sort an image's tokens by attention window, so that each window's patches lie together.

    A token is `merge_size` patches a side, and a window `window_size` tokens. Without one, the image is one
    window. Return the tokens' new order, and the encoder's inputs that describe it.
    """
    rows = patch_rows // merge_size
    columns = patch_columns // merge_size
    window_size = window_size or max(rows, columns)
    tokens = grid_coordinates(rows, columns)
    window_rows, window_columns = (tokens // window_size).T
    windows = window_rows * columns + window_columns  # each token's, as a number
    order = np.argsort(windows, kind="stable")
    _, tokens_in_window = np.unique(windows, return_counts=True)
    first_patches = merge_size * tokens[order, None]
    patches = first_patches + grid_coordinates(merge_size, merge_size)
    return order, {
        "grid": np.array([[rows, columns]]),
        "window_lengths": tokens_in_window * merge_size**2,
        "coordinates": patches.reshape(-1, 2),
        # How far sorting has moved each token. Unlike an index, that holds when images are concatenated.
        "moves": np.argsort(order) - np.arange(len(order)),
    }


class Merger(nn.Module):
    """Turns neighbouring patches into one token. It normalises rows of `norm_size`: a patch, or a token."""

    def __init__(
        self,
        spec: DecoderSpec,
        ops: Ops,
        norm_size: int,
        token_size: int,
        output_size: int,
    ) -> None:
        super().__init__()
        self._norm_size = norm_size
        self._token_size = token_size
        self.ln_q = Norm(norm_size, spec, ops)
        self.mlp = nn.Sequential(
            Linear(token_size, token_size, bias=True),
            nn.GELU(),
            Linear(token_size, output_size, bias=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.view(-1, self._norm_size)
        x = self.ln_q(x)[0]
        tokens = x.view(-1, self._token_size)
        return self.mlp(tokens)


class QwenEncoder(Encoder):
    """The encoder of Qwen2-VL and Qwen2.5-VL. Patches come as `arrange_patches` has sorted them."""

    host_inputs = ("grid", "window_lengths")
    has_patch_bias = False

    def __init__(self, config: Any, spec: DecoderSpec, ops: Ops, output_size: int) -> None:
        super().__init__(spec)
        self.num_frames = config.temporal_patch_size
        self.token_size = spec.hidden_size * config.spatial_merge_size**2
        patch_width = 3 * self.num_frames * config.patch_size**2
        self.patch_embed = Linear(patch_width, spec.hidden_size, self.has_patch_bias)
        self.rotation = RotaryEmbedding(spec.rotary)
        self.tower = Tower(spec, ops)
        self.merger = Merger(
            spec,
            ops,
            norm_size=spec.hidden_size,
            token_size=self.token_size,
            output_size=output_size,
        )

    def layout(self, inputs: Inputs) -> TowerLayout:
        lengths = patch_counts(inputs)
        if not self.tower.spec.sliding_layers:
            return TowerLayout(lengths)
        window_lengths = [item["window_lengths"] for item in inputs]
        return TowerLayout(lengths, np.concatenate(window_lengths))

    def forward(
        self,
        attention: AttentionInputs,
        pixel_values: Tensor,
        coordinates: Tensor,
        moves: Tensor,
        **_: Any,
    ) -> Layers:
        cos_sin = self.rotation.of_coordinates(coordinates)
        (x,) = yield from self.tower(self.embed(pixel_values), attention, cos_sin)
        # Put the tokens back into the image's own order.
        tokens = torch.arange(len(moves), device=moves.device)
        places = tokens + moves
        return self.merger(x).index_select(0, places)

    def embed(self, pixel_values: Tensor) -> Tensor:
        """Embed [patches, 3, frames, pixels], or an image's [patches, 3, pixels] as equal frames."""
        if pixel_values.dim() == 3:
            pixel_values = pixel_values[:, :, None]
        frames = pixel_values.expand(-1, -1, self.num_frames, -1)
        return self.patch_embed(frames.flatten(1))


class Qwen3Encoder(QwenEncoder):
    """Adds learned positions. Each row is a token's embedding, and then its deep-stack features."""

    has_patch_bias = True

    def __init__(self, config: Any, spec: DecoderSpec, ops: Ops, output_size: int) -> None:
        super().__init__(config, spec, ops, output_size)
        self._merge_size = config.spatial_merge_size
        indices = deepstack_layers(config)
        self._depths = [spec.num_layers] + [index + 1 for index in indices]
        self.pos_embed = nn.Embedding(config.num_position_embeddings, spec.hidden_size)
        self.deepstack_merger_list = nn.ModuleList()
        for _ in indices:
            merger = Merger(
                spec,
                ops,
                norm_size=self.token_size,
                token_size=self.token_size,
                output_size=output_size,
            )
            self.deepstack_merger_list.append(merger)

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the square table of positions over an image of `rows` x `columns` tokens."""
        table = self.pos_embed.weight.float()
        merge = self._merge_size
        side = math.isqrt(len(table))
        square = table.T.unflatten(1, (side, -1))  # [hidden, side, side]
        size = (rows * merge, columns * merge)
        grid = F.interpolate(square[None], size, mode="bilinear", align_corners=True)
        # Each token's patches lie together: [rows, columns, merge, merge, hidden].
        grid = grid.reshape(-1, rows, merge, columns, merge)
        grid = grid.permute(1, 3, 2, 4, 0)
        return grid.flatten(0, 3)

    def _positions_of_batch(self, grid: list[list[int]]) -> Tensor:
        by_image = []
        for rows, columns in grid:
            by_image.append(self._positions(rows, columns))
        return torch.cat(by_image)

    def forward(  # type: ignore[override]
        self,
        attention: AttentionInputs,
        pixel_values: Tensor,
        coordinates: Tensor,
        grid: list[list[int]],
        **_: Any,
    ) -> Layers:
        x = self.embed(pixel_values)
        x += self._positions_of_batch(grid).to(x.dtype)
        cos_sin = self.rotation.of_coordinates(coordinates)
        states = yield from self.tower(x, attention, cos_sin, self._depths)
        mergers = [self.merger, *self.deepstack_merger_list]
        features = []
        for merger, state in zip(mergers, states, strict=True):
            features.append(merger(state))
        return torch.cat(features, dim=1)
