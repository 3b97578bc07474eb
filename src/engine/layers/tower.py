"""The base of the vision and audio encoders: transformer layers over a batch's concatenated rows.

They are the decoder's layers and run on its ops. An image, a window or a clip is one range of keys, so a
layer makes one attention call whatever the batch holds.
"""

from collections.abc import Generator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from despina.engine.kv_cache.inputs import GroupInputs, LayerCache
from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import DecoderSpec, activation_named
from despina.engine.layers.transformer import AttentionInputs, DecoderLayer, LayerKV
from despina.engine.ops.interface import (
    AttentionBatch,
    AttentionPlanner,
    KeyRanges,
    NormStyle,
    Ops,
    PagedKV,
    Upload,
)

BLOCK_SIZE = 16  # of a tower's keys and values, whose blocks are simply in order
Layers = Generator[None, None, Tensor]  # pauses after each layer, and returns the embeddings
Inputs = Sequence[dict[str, np.ndarray]]  # of each item of a batch


def tower_spec(
    num_layers: int, hidden_size: int, num_heads: int, mlp_size: int, activation: str, **fields: Any
) -> DecoderSpec:
    """Build a tower's spec. By default it has LayerNorm, biases, a plain MLP and no rotary positions."""
    defaults: dict[str, Any] = {"norm_style": NormStyle(1e-5, centred=True), "rotary": Rotary(())}
    defaults |= {"gated_mlp": False, "qkv_bias": True, "output_bias": True, "mlp_bias": True}
    return DecoderSpec(
        vocab_size=0,
        max_positions=0,
        tied_head=False,
        num_layers=num_layers,
        hidden_size=hidden_size,
        mlp_size=mlp_size,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=hidden_size // num_heads,
        activation=activation_named(activation),
        **defaults | fields,
    )


class TowerLayout(NamedTuple):
    """Which rows of a batch attend to each other."""

    lengths: np.ndarray  # of each image, tile or clip
    window_lengths: np.ndarray | None = None  # for the layers with window attention
    # For rows that see only a part of their image: the slot of each row's key, and where its range ends.
    slots: np.ndarray | None = None
    key_ends: np.ndarray | None = None

    def attention_inputs(self, planner: AttentionPlanner | None, upload: Upload) -> AttentionInputs:
        num_rows = int(self.lengths.sum())

        def attention(lengths: np.ndarray, key_ends: np.ndarray | None) -> AttentionBatch:
            bounds = np.concatenate([[0], lengths.cumsum()])
            ends = bounds[1:].repeat(lengths) if key_ends is None else key_ends
            ranges = KeyRanges(bounds, bounds[:-1].repeat(lengths), ends, np.zeros_like(lengths))
            return AttentionBatch.from_host(ranges, np.arange(-(-num_rows // BLOCK_SIZE)), planner, upload)

        slots = upload((np.arange(num_rows) if self.slots is None else self.slots).astype(np.int32))
        full = attention(self.lengths, self.key_ends)
        sliding = full if self.window_lengths is None else attention(self.window_lengths, None)
        return AttentionInputs({0: GroupInputs(slots, full), 1: GroupInputs(slots, sliding)})


class Tower(nn.Module):
    def __init__(self, spec: DecoderSpec, ops: Ops, layer_type: type[DecoderLayer] = DecoderLayer) -> None:
        super().__init__()
        self.spec = spec
        self._precision = ops.precision
        self.layers = nn.ModuleList(layer_type(spec, ops, index) for index in range(spec.num_layers))

    def forward(
        self, x: Tensor, inputs: AttentionInputs, cos_sin: Tensor | None = None, depths: Sequence[int] = ()
    ) -> Generator[None, None, list[Tensor]]:
        """Return the hidden states [rows, hidden] after each of `depths` layers; by default, after all."""
        spec = self.spec
        depths = depths or [len(self.layers)]
        shape = (-(-len(x) // BLOCK_SIZE), BLOCK_SIZE, spec.num_heads, spec.head_size)
        pages = PagedKV(*x.new_empty((2, *shape), dtype=self._precision))  # each layer overwrites it
        if cos_sin is None:
            cos_sin = x.new_empty((len(x), 0), dtype=torch.float32)
        x = x.contiguous()
        residual = None
        states = {0: x} if 0 in depths else {}
        for depth in range(1, max(depths) + 1):
            kv = LayerKV(LayerCache(pages, int(depth - 1 in spec.sliding_layers)), None)
            x, residual = self.layers[depth - 1](x, residual, cos_sin, inputs, kv)
            if depth in depths:
                states[depth] = x + residual
            yield
        return [states[depth] for depth in depths]


class Encoder(nn.Module):
    """Turns a batch of media items into embeddings. Their inputs arrive concatenated along dimension 0.

    `forward(attention, **inputs)` is a generator of `Layers`. Inputs that were uint8 arrive normalised.
    """

    host_inputs: ClassVar[tuple[str, ...]] = ()  # small ones that stay on the host, and arrive as lists
    kernel_obstacle: ClassVar[str | None] = None  # why it runs without our kernels and graphs, if it does

    def __init__(self, spec: DecoderSpec | None) -> None:
        super().__init__()
        self.spec = spec  # of its tower, if it has one
        # For graph capture: the name of the tower's only input, and the shape of one image, tile or clip.
        self.fixed_input: tuple[str, tuple[int, ...]] | None = None
        self.fixed_rows = 0  # the tower's rows for one image, tile or clip

    @property
    def num_layers(self) -> int:
        return self.spec.num_layers if self.spec else 0

    def layout(self, inputs: Inputs) -> TowerLayout:
        assert self.fixed_input is not None
        return TowerLayout(np.full(sum(len(one[self.fixed_input[0]]) for one in inputs), self.fixed_rows))

    def flops(self, layout: TowerLayout) -> float:
        """Count the FLOPs of the tower's matrix products and attention for `layout`."""
        if (spec := self.spec) is None:
            return 0
        lengths = layout.lengths.astype(float)
        num_sliding = len(spec.sliding_layers)
        num_weights = spec.hidden_size * (4 * spec.hidden_size + (2 + spec.gated_mlp) * spec.mlp_size)
        num_pairs = (self.num_layers - num_sliding) * (lengths**2).sum()
        if layout.window_lengths is not None:
            num_pairs += num_sliding * (layout.window_lengths.astype(float) ** 2).sum()
        return float(2 * num_weights * self.num_layers * lengths.sum() + 4 * spec.hidden_size * num_pairs)
