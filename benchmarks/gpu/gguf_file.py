"""Writes a Llama as a GGUF file of random blocks, with the types that llama.cpp would choose."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter

# For each type: at which byte of a block its float16 factors start, and values that give weights near 0.02.
_FACTORS = {"Q8_0": (0, [3e-4]), "Q4_K": (0, [6e-5, 4.5e-4]), "Q6_K": (208, [1.5e-5])}


class LlamaSizes(NamedTuple):
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int


LLAMA_8B = LlamaSizes(32, 4096, 14336, num_heads=32, num_kv_heads=8, vocab_size=128256)
TINY_LLAMA = LlamaSizes(1, 256, 256, num_heads=4, num_kv_heads=2, vocab_size=256)


def bits_per_weight(type_name: str) -> float:
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    return 8 * block_bytes / block_size


def random_blocks(type_name: str, shape: tuple[int, int]) -> np.ndarray:
    """Draw a matrix of this type, as the bytes that a file has for each row."""
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    height, width = shape
    generator = np.random.default_rng(0)
    blocks = generator.integers(256, size=(height, width // block_size, block_bytes), dtype=np.uint8)
    start, factors = _FACTORS[type_name]
    factor_bytes = np.array(factors, np.float16).view(np.uint8)
    blocks[..., start : start + len(factor_bytes)] = factor_bytes
    return blocks.reshape(height, -1)


def _has_more_bits(layer: int, num_layers: int) -> bool:
    """Tell whether Q4_K_M has Q6_K in this layer: in the outer eighths, and in every third between."""
    first_between = num_layers // 8
    is_between = first_between <= layer < 7 * num_layers // 8
    return not is_between or (layer - first_between) % 3 == 2


def _matrices(sizes: LlamaSizes, mixture: str) -> dict[str, tuple[str, tuple[int, int]]]:
    """Return the type and the shape of each matrix in a file of the `mixture` Q8_0 or Q4_K_M."""
    usual, finer = ("Q4_K", "Q6_K") if mixture == "Q4_K_M" else (mixture, mixture)
    hidden = sizes.hidden_size
    kv_size = hidden // sizes.num_heads * sizes.num_kv_heads
    matrices = {
        "token_embd": (usual, (sizes.vocab_size, hidden)),
        "output": (finer, (sizes.vocab_size, hidden)),
    }
    for layer in range(sizes.num_layers):
        varying = finer if _has_more_bits(layer, sizes.num_layers) else usual
        matrices |= {
            f"blk.{layer}.attn_q": (usual, (hidden, hidden)),
            f"blk.{layer}.attn_k": (usual, (kv_size, hidden)),
            f"blk.{layer}.attn_v": (varying, (kv_size, hidden)),
            f"blk.{layer}.attn_output": (usual, (hidden, hidden)),
            f"blk.{layer}.ffn_gate": (usual, (sizes.mlp_size, hidden)),
            f"blk.{layer}.ffn_up": (usual, (sizes.mlp_size, hidden)),
            f"blk.{layer}.ffn_down": (varying, (hidden, sizes.mlp_size)),
        }
    return matrices


def write_llama(path: Path, sizes: LlamaSizes, mixture: str) -> None:
    """Write the file, which has no tokenizer. Matrices of one type and shape have the same blocks."""
    writer = GGUFWriter(path, "llama")
    writer.add_block_count(sizes.num_layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(sizes.hidden_size)
    writer.add_feed_forward_length(sizes.mlp_size)
    writer.add_head_count(sizes.num_heads)
    writer.add_head_count_kv(sizes.num_kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)

    draw = cache(random_blocks)
    for name, (type_name, shape) in _matrices(sizes, mixture).items():
        writer.add_tensor(f"{name}.weight", draw(type_name, shape), raw_dtype=GGMLQuantizationType[type_name])
    norms = ["output_norm"]
    for layer in range(sizes.num_layers):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(sizes.hidden_size, np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
