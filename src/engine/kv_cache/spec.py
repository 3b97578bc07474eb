"""How a model's attention layers declare what they keep."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from despina.engine.kv_cache.kinds.attention import FullAttention
from despina.engine.kv_cache.kinds.base import CacheKind
from despina.engine.kv_cache.kinds.indexed import IndexedAttention, Indexer
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.ops.interface import IndexerShape, LatentShape, OpShapes, Selection


class AttentionSpec(NamedTuple):
    """A layer's attention on this rank. Layers with equal specs form a KV group."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    kind: CacheKind = FullAttention()

    @property
    def kv_width(self) -> int:
        """The numbers that one token has in each of the layer's tensors."""
        return self.num_kv_heads * self.head_size

    @property
    def indexer(self) -> Indexer | None:
        return self.kind.indexer if isinstance(self.kind, IndexedAttention) else None

    def fit(self, shapes: OpShapes) -> OpShapes:
        """Return `shapes` with this layer's heads."""
        kind = self.kind
        latent = None
        if isinstance(kind, LatentAttention):
            rotary_size = self.head_size - kind.latent_size
            latent = LatentShape(kind.latent_size, rotary_size, kind.key_size, kind.value_size)
        if isinstance(kind, IndexedAttention):
            own = kind.indexer
            own.check_block_size(shapes.block_size)
            selection = Selection(own.top_k, own.pool_size)
            indexer = IndexerShape(selection, own.num_heads, own.size, own.rotary_size, own.is_interleaved)
            shapes = replace(shapes, indexer=indexer, rotary_size=own.rotary_size)
        return replace(
            shapes,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            latent=latent,
        )


class AttentionLayer(NamedTuple):
    """One of a model's calls of attention."""

    spec: AttentionSpec
    shares: int | None = None  # the earlier layer whose KV it reads, in place of keeping its own
    has_indexer: bool = False  # in indexed attention, it keeps index keys and chooses for itself

    @property
    def flops_per_key(self) -> int:
        """The FLOPs that one more key in sight costs a query of a long prompt."""
        spec = self.spec
        kind = spec.kind
        if spec.indexer:  # which bounds the keys that attention reads
            indexer = spec.indexer
            return self.has_indexer * 2 * indexer.num_heads * indexer.size // indexer.pool_size
        if isinstance(kind, LatentAttention):
            rotary_size = spec.head_size - kind.latent_size
            return 2 * spec.num_heads * (kind.key_size + rotary_size + kind.value_size)
        return 4 * spec.num_heads * spec.head_size


def keeps_only_text(layers: Sequence[AttentionLayer]) -> bool:
    """Return whether `layers` attend to nothing but the request's own tokens."""
    return all(layer.spec.kind.follows_text for layer in layers)


def keys_last_one_step(layers: Sequence[AttentionLayer]) -> bool:
    """Return whether `layers` are those of a model with no KV cache."""
    return any(layer.spec.kind.lasts_one_step for layer in layers)


def has_windows(layers: Sequence[AttentionLayer]) -> bool:
    """Return whether any of `layers` sees only a bounded number of keys."""
    return any(layer.spec.kind.reach for layer in layers)


def flops_per_key(layers: Sequence[AttentionLayer]) -> int:
    """Return the FLOPs that one more key of context costs a query.

    Only the layers that see the whole context count. If there are none, the first layer stands for them.
    """
    on_text = [layer for layer in layers if layer.spec.kind.follows_text or layer.spec.kind.lasts_one_step]
    counted = [layer for layer in on_text if layer.spec.kind.reach is None]
    if not counted:
        counted = on_text[:1]
    return sum(layer.flops_per_key for layer in counted)
