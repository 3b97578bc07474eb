"""The base of the vision and audio encoders: transformer layers over a batch's concatenated rows.

They are the decoder's layers and run on its ops. An image, a window or a clip is one range of keys, so a
layer makes one attention call whatever the batch holds.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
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
_FULL_GROUP = 0  # the KV group of the layers that see a whole image
_WINDOW_GROUP = 1
Inputs = Sequence[dict[str, np.ndarray]]  # of each item of a batch


def tower_spec(
    *,
    num_layers: int,
    hidden_size: int,
    num_heads: int,
    mlp_size: int,
    activation: str,
    **fields: Any,
) -> DecoderSpec:
    """Build a tower's spec. By default it has LayerNorm, biases, a plain MLP and no rotary positions."""
    defaults: dict[str, Any] = {
        "norm_style": NormStyle(1e-5, centred=True),
        "rotary": Rotary(()),
        "gated_mlp": False,
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
    }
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
        blocks = np.arange(math.ceil(num_rows / BLOCK_SIZE))
        host_slots = self.slots
        if host_slots is None:
            host_slots = np.arange(num_rows)
        slots = upload(host_slots.astype(np.int32))
        ranges = _key_ranges(self.lengths, self.key_ends)
        full = AttentionBatch.from_host(ranges, blocks, planner, upload)
        windows = full
        if self.window_lengths is not None:
            ranges = _key_ranges(self.window_lengths, key_ends=None)
            windows = AttentionBatch.from_host(ranges, blocks, planner, upload)
        groups = {
            _FULL_GROUP: GroupInputs(slots, replace(full, are_whole=True)),
            _WINDOW_GROUP: GroupInputs(slots, replace(windows, are_whole=True)),
        }
        return AttentionInputs(groups)


def _key_ranges(lengths: np.ndarray, key_ends: np.ndarray | None) -> KeyRanges:
    """Let the rows of each run of `lengths` see that run: all of it, or up to their `key_ends`."""
    bounds = np.concatenate([[0], lengths.cumsum()])
    if key_ends is None:
        key_ends = bounds[1:].repeat(lengths)
    return KeyRanges(
        query_starts=bounds,
        key_starts=bounds[:-1].repeat(lengths),
        key_ends=key_ends,
        table_starts=np.zeros_like(lengths),
    )


def patch_counts(inputs: Inputs) -> np.ndarray:
    """Count each item's patches, where the processor has cut the images into them."""
    counts = [len(item["pixel_values"]) for item in inputs]
    return np.array(counts)


class Tower(nn.Module):
    """An encoder's transformer layers. It pauses after each, so that decode steps can run in between."""

    def __init__(self, spec: DecoderSpec, ops: Ops, layer_type: type[DecoderLayer] = DecoderLayer) -> None:
        super().__init__()
        self.spec = spec
        self._precision = ops.precision
        layers = [layer_type(spec, ops, index) for index in range(spec.num_layers)]
        self.layers = nn.ModuleList(layers)

    def forward(
        self,
        x: Tensor,
        inputs: AttentionInputs,
        cos_sin: Tensor | None = None,
        depths: Sequence[int] = (),
    ) -> Generator[None, None, list[Tensor]]:
        """Return the hidden states [rows, hidden] after each of `depths` layers; by default, after all."""
        spec = self.spec
        depths = depths or [len(self.layers)]
        # All layers share one cache, since each reads only the keys that it has just stored.
        num_rows = len(x)
        num_blocks = math.ceil(num_rows / BLOCK_SIZE)
        shape = (2, num_blocks, BLOCK_SIZE, spec.num_heads, spec.head_size)
        keys, values = x.new_empty(shape, dtype=self._precision)
        pages = PagedKV(keys, values)
        if cos_sin is None:
            cos_sin = x.new_empty((num_rows, 0), dtype=torch.float32)
        x = x.contiguous()
        residual = None
        states = {0: x} if 0 in depths else {}
        for index in range(max(depths)):
            group = _WINDOW_GROUP if index in spec.sliding_layers else _FULL_GROUP
            kv = LayerKV(text=LayerCache(pages, group), cross=None)
            layer = self.layers[index]
            x, residual = layer(x, residual, cos_sin, inputs, kv)
            depth = index + 1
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
    # Whether the PyTorch ops around its tower give an item the same bits in any batch. If not, a CPU encodes
    # each item by itself, which costs little unless the items have only a few dozen rows.
    is_batch_invariant: ClassVar[bool] = False

    def __init__(self, spec: DecoderSpec | None) -> None:
        super().__init__()
        self.spec = spec  # of its tower, if it has one
        # For graph capture: the name of the tower's only input, and the shape of one image, tile or clip.
        self.fixed_input: tuple[str, tuple[int, ...]] | None = None
        self.fixed_rows = 0  # the tower's rows for one image, tile or clip

    @property
    def num_layers(self) -> int:
        return self.spec.num_layers if self.spec else 0

    def layer_stacks(self) -> list[nn.Module]:
        """Return the modules that hold its transformer layers."""
        return [module for module in self.modules() if isinstance(module, Tower)]

    def layout(self, inputs: Inputs) -> TowerLayout:
        """Say which rows attend to each other. An encoder with no `fixed_input` overrides this."""
        assert self.fixed_input is not None
        name, _ = self.fixed_input
        count = sum(len(item[name]) for item in inputs)
        return TowerLayout(np.full(count, self.fixed_rows))

    def flops(self, layout: TowerLayout) -> float:
        """Count the FLOPs of the tower's matrix products and attention for `layout`."""
        spec = self.spec
        if spec is None:
            return 0
        lengths = layout.lengths.astype(float)
        num_mlp_matrices = 3 if spec.gated_mlp else 2
        attention_weights = 4 * spec.hidden_size**2
        mlp_weights = num_mlp_matrices * spec.hidden_size * spec.mlp_size
        num_weights = self.num_layers * (attention_weights + mlp_weights)
        product_flops = 2 * num_weights * lengths.sum()

        num_sliding = len(spec.sliding_layers)
        num_full = self.num_layers - num_sliding
        num_pairs = num_full * np.square(lengths).sum()  # of a query and a key
        if layout.window_lengths is not None:
            window_lengths = layout.window_lengths.astype(float)
            num_pairs += num_sliding * np.square(window_lengths).sum()
        attention_flops = 4 * spec.hidden_size * num_pairs
        return float(product_flops + attention_flops)
