"""The random GGUF files that the GPU check times are like real ones."""

import gguf
import pytest

from benchmarks.gpu.gguf_file import TINY_LLAMA, _matrices, random_blocks


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
def test_random_blocks_hold_weights_of_a_usual_size(name):
    values = gguf.dequantize(random_blocks(name, (64, 512)), gguf.GGMLQuantizationType[name])
    assert abs(values.mean()) < 0.003
    assert 0.01 < values.std() < 0.03


def test_q4_k_m_has_the_types_that_llama_quantize_chooses(gguf_files):
    """Of two layers, the second gets more bits."""
    tensors = gguf.GGUFReader(gguf_files.quantized("qwen2", "Q4_K_M")).tensors
    expected = {tensor.name: tensor.tensor_type.name for tensor in tensors if len(tensor.shape) > 1}
    matrices = _matrices(TINY_LLAMA._replace(num_layers=2), "Q4_K_M")
    assert {f"{name}.weight": type_name for name, (type_name, _) in matrices.items()} == expected
