"""Shapes at which the ops are probed."""

from dataclasses import replace

import torch

from despina.engine.ops.cuda.tiling import Gpu
from despina.engine.ops.interface import Gate, NormStyle, OpShapes, Router, StateShape
from despina.engine.ops.quantized_weight import FP8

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
# The norms of Gemma 4, which are fused with the ops around them.
FUSED_NORMS = {"qk_norm": True, "value_norm": True, "shares_kv": True, "has_sandwich": True}
SMALL_SHAPES = {
    "fused norms": replace(_PLAIN, head_size=24, rotary_size=8, hidden_size=72, **FUSED_NORMS, **_GEMMA),
    "plain": _PLAIN,
    "float16": replace(_PLAIN, dtype=torch.float16, head_size=64, rotary_size=64, qk_norm=True),
    "odd sizes": replace(
        _PLAIN, block_size=5, hidden_size=72, num_heads=9, num_kv_heads=3, head_size=24, rotary_size=24
    ),
    "half rotary": replace(_PLAIN, num_heads=2, hidden_size=40, rotary_size=8, block_size=1, **_LAYER_NORM),
    "head of two parts": replace(_PLAIN, num_heads=1, num_kv_heads=1, head_size=72, rotary_size=72),
    "one big group": replace(_PLAIN, num_heads=20, num_kv_heads=1, rotary_size=0, **_GEMMA),
}
_CONV, _GROUPED = StateShape("conv", (3, 300)), Router(24, 5, True, True, 3, 2, 2.5)
# For the ops of experts and of recurrent layers.
MIXER_SHAPES = {
    "qwen": replace(
        _PLAIN,
        router=Router(12, 3, scales_experts=True, has_shared=True),
        gate=Gate("silu"),
        states=(_CONV, StateShape("delta", (4, 24, 40))),
    ),
    "grouped": replace(
        _PLAIN,
        router=_GROUPED,
        gate=Gate("relu2", False, has_bias=True),
        states=(StateShape("mamba", (4, 8, 20)),),
    ),
    "clamped": replace(
        _PLAIN,
        router=Router(4, 1, False),
        gate=Gate("quick_gelu", True, 0.5, 1.0, True),
        states=(StateShape("conv", (2, 24)),),
    ),
    "gelu": replace(
        _PLAIN, router=Router(8, 2, False, True), gate=Gate("gelu"), states=(StateShape("conv", (1, 8)),)
    ),
    "float16": replace(
        _PLAIN,
        dtype=torch.float16,
        router=_GROUPED,
        gate=Gate("gelu_tanh"),
        states=(_CONV, StateShape("delta", (4, 16, 16))),
    ),
}
MIXER_OPS = ["route", "experts", "convolve", "scan", "delta_rule", "gated_norm", "sigmoid_gate"]


def real_mixer_shapes(dtype, device):
    """DeepSeek-V3's router, and the states of Qwen3-Next and Nemotron-H."""
    states = [("conv", (3, 8192)), ("delta", (32, 128, 128)), ("mamba", (128, 128, 64))]
    router = Router(256, 8, True, True, 8, 4, 2.5)
    return replace(
        _PLAIN,
        device=device,
        dtype=dtype,
        router=router,
        gate=Gate("silu"),
        states=tuple(map(StateShape._make, states)),
    )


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


_FEW_HEADS = replace(real_shapes(128, torch.bfloat16, torch.device("cpu")), num_heads=8, num_kv_heads=2)
# Each path of the attention kernels. Tests share these, since every other shape is compiled anew.
ATTENTION_SHAPES = {
    "heads of 128": _FEW_HEADS,
    "FP8 KV": replace(_FEW_HEADS, kv_dtype=FP8),
    "sinks": replace(_FEW_HEADS, head_size=64, rotary_size=64, num_kv_heads=1, has_sinks=True),
    "two parts": replace(
        _FEW_HEADS,
        head_size=72,
        rotary_size=72,
        num_heads=7,
        num_kv_heads=1,
        block_size=5,
        dtype=torch.float16,
    ),
    "wide and capped": replace(
        _FEW_HEADS, head_size=256, rotary_size=256, num_heads=4, num_kv_heads=1, soft_cap=3.0
    ),
}
_ENCODER = replace(_FEW_HEADS, num_heads=2, num_kv_heads=2, rotary_size=0)
# The heads of MiniLM and of BERT-base.
ENCODER_SHAPES = {f"heads of {size}": replace(_ENCODER, head_size=size) for size in (32, 64)}
