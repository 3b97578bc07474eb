"""Shapes at which the ops of indexed attention are probed."""

from dataclasses import replace

import torch

from despina.engine.ops.interface import IndexedShapes, Selection
from despina.engine.ops.quantized_weight import FP8
from tests.support.shapes import real_shapes

INDEXED_OPS = ["store_index_keys", "choose_keys", "attend_chosen"]
_PLAIN = real_shapes(128, torch.bfloat16, torch.device("cpu"))
_GLM_5 = IndexedShapes(  # on one of eight ranks
    selection=Selection(2048),
    index_heads=32,
    index_size=128,
    rotary_size=64,
    is_interleaved=True,
    num_heads=8,
    num_kv_heads=1,
    head_size=576,
    latent_size=512,
)
_DEEPSEEK = _GLM_5._replace(index_heads=64, is_interleaved=False, num_heads=64)  # on one of two
_QWEN4 = IndexedShapes(
    selection=Selection(512, pool_size=4),
    index_heads=4,
    index_size=256,
    rotary_size=0,
    is_interleaved=False,
    num_heads=16,
    num_kv_heads=2,
    head_size=256,
)
_ODD = IndexedShapes(
    selection=Selection(5),
    index_heads=3,
    index_size=22,
    rotary_size=6,
    is_interleaved=True,
    num_heads=3,
    num_kv_heads=1,
    head_size=30,
    latent_size=24,
)
INDEXED_SHAPES = {
    "GLM-5": replace(_PLAIN, indexed=_GLM_5),
    "DeepSeek-V3.2 with FP8 KV": replace(_PLAIN, indexed=_DEEPSEEK, kv_dtype=FP8),
    "Qwen4": replace(_PLAIN, indexed=_QWEN4),
    "odd sizes": replace(_PLAIN, indexed=_ODD, block_size=5, dtype=torch.float32),
}
