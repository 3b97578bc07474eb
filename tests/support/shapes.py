"""Shapes at which the ops are probed."""

from dataclasses import replace

import torch

from despina.engine.ops.cuda.tiling import Gpu
from despina.engine.ops.interface import NormStyle, OpShapes

H100 = Gpu(90, 132)
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_PLAIN = OpShapes(
    device=DEVICE,
    dtype=torch.float32,
    block_size=16,
    hidden_size=64,
    mlp_size=96,
    num_heads=4,
    num_kv_heads=2,
    head_size=16,
    rotary_size=16,
    norm_style=NormStyle(1e-5),
    qk_norm=False,
    activation="silu",
    gated=True,
    soft_cap=None,
)
_LAYER_NORM = {
    "norm_style": NormStyle(1e-5, centred=True),
    "qk_norm": True,
    "activation": "relu2",
    "gated": False,
}
_GEMMA = {"norm_style": NormStyle(1e-6, weight_offset=1.0), "activation": "gelu_tanh", "soft_cap": 3.0}
# No bfloat16: the interpreter's products in it are wrong.
SMALL_SHAPES = {
    "plain": _PLAIN,
    "float16": replace(_PLAIN, dtype=torch.float16, head_size=64, rotary_size=64, qk_norm=True),
    "odd sizes": replace(
        _PLAIN, block_size=5, hidden_size=72, num_heads=9, num_kv_heads=3, head_size=24, rotary_size=24
    ),
    "half rotary": replace(_PLAIN, num_heads=2, hidden_size=40, rotary_size=8, block_size=1, **_LAYER_NORM),
    "head of two parts": replace(_PLAIN, num_heads=1, num_kv_heads=1, head_size=72, rotary_size=72),
    "one big group": replace(_PLAIN, num_heads=20, num_kv_heads=1, rotary_size=0, **_GEMMA),
}


def real_shapes(head_size, dtype, device):
    """Those of Fuyu 8B, SigLIP, Qwen2.5-VL's tower, Llama 3 8B and Gemma 2 9B."""
    common = replace(_PLAIN, device=device, dtype=dtype, head_size=head_size, rotary_size=head_size)
    common = replace(common, hidden_size=4096, mlp_size=14336)
    return {
        64: replace(common, num_heads=64, num_kv_heads=64, rotary_size=32, **_LAYER_NORM),
        72: replace(common, num_heads=16, num_kv_heads=16, hidden_size=1152, mlp_size=4304),
        80: replace(common, num_heads=16, num_kv_heads=16, hidden_size=1280, mlp_size=3456),
        128: replace(common, num_heads=32, num_kv_heads=8),
        256: replace(common, num_heads=16, num_kv_heads=8, hidden_size=3584, **_GEMMA),
    }[head_size]
