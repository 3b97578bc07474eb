"""Each type, in files that llama-quantize wrote, against transformers' reading of the same file."""

import gguf
import pytest
import torch

from despina.engine.gguf.model import QUANTIZED_TYPES
from despina.engine.layers.experts import FusedExperts
from despina.engine.models.native import filling
from despina.engine.quantization.method import QuantizedMethod
from tests.support.gguf_models import answer_of, assert_within_rounding, logprob_errors, model_of_file
from tests.support.harness import Harness

MIXED_EXPERTS = (
    *("--tensor-type", "blk.0.ffn_gate_exps=q4_k", "--tensor-type", "blk.0.ffn_up_exps=q6_k"),
    *("--tensor-type", "blk.1.ffn_gate_exps=q8_0", "--tensor-type", "blk.1.ffn_up_exps=q5_0"),
    *("--tensor-type", "blk.0.ffn_down_exps=q3_k"),
)


def types_in(path):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1}


def errors_of(harness, model):
    answer = answer_of(harness)
    return logprob_errors(answer.token_ids, answer.logprobs, model)


def check(path, monkeypatch, checkpoint=None):
    """The reference ops round nothing, so they must agree closely. Return the model on the fast kernels."""
    model = model_of_file(path, checkpoint)
    harness = Harness(path)
    answer = answer_of(harness, num_tokens=12)
    assert_within_rounding(answer.token_ids, answer.logprobs, model)
    monkeypatch.setenv("DESPINA_OPS", "reference")
    assert errors_of(Harness(path), model).max() < 1e-3
    return harness.model


@pytest.mark.parametrize("name", [name for name in QUANTIZED_TYPES if name != "MXFP4"])
def test_a_model_in_one_type(name, gguf_files, monkeypatch):
    path = gguf_files.quantized("llama", name, "--pure", "--token-embedding-type", name)
    assert types_in(path) == {name}
    monkeypatch.setenv("DESPINA_OPS", "kernels")  # a slow path fails the load
    decoder = check(path, monkeypatch).decoder
    assert decoder.lm_head is None
    assert [name for name, parameter in decoder.named_parameters() if parameter.dim() > 1] == []


@pytest.mark.parametrize(
    ("name", "mixture", "flags", "types"),
    [
        ("qwen2", "Q4_K_M", (), {"Q4_K", "Q6_K"}),
        ("qwen2", "Q4_0", ("--tensor-type", "ffn_gate=q5_k", "--tensor-type", "attn_k=f16"), {"Q5_K", "F16"}),
        ("qwen3moe", "Q4_K_M", (), {"Q4_K", "Q6_K"}),
        ("qwen35moe", "Q4_K_M", (), {"Q4_K", "Q6_K"}),
        ("qwen3moe", "MXFP4_MOE", (), {"MXFP4", "Q8_0"}),
        ("qwen3moe", "Q4_K_M", MIXED_EXPERTS, {"Q3_K", "Q4_K", "Q5_0", "Q6_K", "Q8_0"}),
        ("qwen3moe", "Q4_0", ("--tensor-type", "blk.0.ffn_gate_exps=f16"), {"Q4_0", "F16"}),
    ],
)
def test_a_mixture_of_types(name, mixture, flags, types, gguf_files, monkeypatch):
    path = gguf_files.quantized(name, mixture, *flags)
    assert types_in(path) >= types
    check(path, monkeypatch, gguf_files.checkpoint(name) if name == "qwen3moe" else None)


@pytest.mark.parametrize(("name", "dtype"), [("F16", "auto"), ("BF16", "float32")])
def test_16_bits_are_computed_with_exactly(name, dtype, gguf_files):
    path = gguf_files.quantized("llama", name)
    assert types_in(path) == {name}
    harness = Harness(path, dtype=dtype)
    tolerance = 1e-3 if harness.model.device.type == "cpu" else 0.05
    assert errors_of(harness, model_of_file(path)).max() < tolerance


@pytest.mark.parametrize(
    ("name", "mixture", "flags", "dtype"),
    [
        ("llama", "F16", (), torch.float16),
        ("llama", "BF16", (), torch.bfloat16),
        ("qwen2", "Q4_K_M", (), torch.bfloat16),
        ("qwen2", "Q4_0", ("--tensor-type", "ffn_gate=q5_k", "--tensor-type", "attn_k=f16"), torch.float16),
        ("qwen3moe", "Q4_K_M", (), torch.float32),  # its random routers need all their bits
    ],
)
def test_the_dtype_is_bfloat16_only_if_that_rounds_no_matrix(name, mixture, flags, dtype, gguf_files):
    assert Harness(gguf_files.quantized(name, mixture, *flags)).family.config.dtype == dtype


def test_no_more_than_one_layer_is_unpacked_at_a_time(gguf_files, monkeypatch):
    """Qwen2's biases and a layer's experts come apart from the matrices that they are packed with."""
    note_loaded = filling._EarlyPacking.note_loaded
    counts = []

    def count_unpacked(packing, name):
        unpacked = set()
        for path, module in packing._model.named_modules():
            method = getattr(module, "method", None)
            has_parts = isinstance(method, QuantizedMethod) and method.parts
            if has_parts or (
                isinstance(module, FusedExperts) and getattr(module.up.method, "quantized", None)
            ):
                unpacked.add(tuple(path.split(".")[:3]))
        counts.append(len(unpacked))
        note_loaded(packing, name)

    monkeypatch.setattr(filling._EarlyPacking, "note_loaded", count_unpacked)
    for name in ("qwen2", "qwen3moe"):
        Harness(gguf_files.quantized(name, "Q4_K_M"))
    assert max(counts) == 1
