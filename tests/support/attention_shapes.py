"""Shapes at which the ops of latent and of indexed attention are probed. The heads are those of one rank."""

from dataclasses import replace

import torch

from despina.engine.kv_cache.kinds.indexed import IndexedAttention, IndexedLatentAttention, Indexer
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.kv_cache.spec import AttentionSpec
from despina.engine.ops.quantized_weight import FP8
from tests.support.shapes import real_shapes

LATENT_OPS = ["store_latents", "attend_latents", "attend_expanded"]
INDEXED_OPS = ["store_index_keys", "choose_keys", "attend_chosen"]
_PLAIN = real_shapes(128, torch.bfloat16, torch.device("cpu"))
_ODD = {"block_size": 5, "dtype": torch.float32}


def _shapes(num_heads, num_kv_heads, head_size, kind, **changes):
    return replace(AttentionSpec(num_heads, num_kv_heads, head_size, kind).fit(_PLAIN), **changes)


LATENT_SHAPES = {
    "DeepSeek-V3 on 8 ranks": _shapes(16, 1, 576, LatentAttention(512, 128, 128)),
    "GLM-4 MoE Lite": _shapes(20, 1, 576, LatentAttention(512, 192, 256)),
    "Mistral Small 4 with FP8 KV": _shapes(32, 1, 320, LatentAttention(256, 64, 128), kv_dtype=FP8),
    # Several groups of heads, and no width that is a power of two.
    "odd sizes": _shapes(66, 1, 36, LatentAttention(24, 20, 10), **_ODD),
}
_GLM_5 = Indexer(top_k=2048, pool_size=1, num_heads=32, size=128, rotary_size=64, is_interleaved=True)
_DEEPSEEK = _GLM_5._replace(num_heads=64, is_interleaved=False)
_QWEN4 = Indexer(top_k=512, pool_size=4, num_heads=4, size=256, rotary_size=64, is_interleaved=False)
_SMALL = Indexer(top_k=5, pool_size=1, num_heads=3, size=22, rotary_size=6, is_interleaved=True)
INDEXED_SHAPES = {
    "GLM-5 on 8 ranks": _shapes(8, 1, 576, IndexedLatentAttention(512, 192, 256, _GLM_5)),
    "DeepSeek-V3.2 on 2 ranks with FP8 KV": _shapes(
        64, 1, 576, IndexedLatentAttention(512, 128, 128, _DEEPSEEK), kv_dtype=FP8
    ),
    "Qwen4": _shapes(16, 2, 256, IndexedAttention(_QWEN4)),
    "odd sizes": _shapes(3, 1, 30, IndexedLatentAttention(24, 20, 10, _SMALL), **_ODD),
}
