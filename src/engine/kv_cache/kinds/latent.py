"""Multi-head latent attention (MLA), as in DeepSeek-V3."""

from dataclasses import dataclass

from despina.engine.kv_cache.kinds.attention import FullAttention


@dataclass(frozen=True)
class LatentAttention(FullAttention):
    """A token keeps one row for all heads: its compressed latent, and then its rotary key.

    Each head's key and value are linear in the latent. So the layer's spec has one KV head, as wide as that
    row.
    """

    num_tensors = 1

    latent_size: int
    key_size: int  # of the part of a head's key that comes from the latent
    value_size: int
