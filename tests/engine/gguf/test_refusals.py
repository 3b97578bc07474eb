"""All that a file says is used, or the file is refused by name."""

import gguf
import numpy as np
import pytest

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.gguf.header import read_header
from tests.support.gguf_models import rewritten
from tests.support.harness import Harness

ONES = np.ones(256, np.float32)


def opened(path):
    return Checkpoint.open(parse_settings({"model": str(path)}))


@pytest.fixture(scope="module")
def llama(gguf_files):
    return gguf_files.converted("llama")


def test_a_header_reads_as_with_the_librarys_own_reader(llama):
    reader = gguf.GGUFReader(llama)
    header = read_header(llama)
    assert header.metadata == {key: field.contents() for key, field in reader.fields.items()}
    expected = [(tensor.name, tensor.data.shape, tensor.data_offset) for tensor in reader.tensors]
    assert [(tensor.name, tensor.shape, tensor.offset) for tensor in header.tensors.values()] == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "phi3", "the architecture phi3, which is not supported"),
        ("general.type", "adapter", "is not a model"),
        ("general.sampling.mirostat", 2, "general.sampling.mirostat"),
        ("prism.hadamard.version", 1, "prism.hadamard.version"),
        ("llama.tensor_data_layout", "other", "llama.tensor_data_layout"),
        ("llama.logit_scale", 0.5, "llama.logit_scale"),
        ("llama.attention.sliding_window", 8, "llama.attention.sliding_window"),
        ("llama.attention.causal", False, "`llama.attention.causal` of False"),
        ("llama.attention.value_length", 32, "`llama.attention.value_length` of 32"),
        ("llama.attention.head_count", 0, "`llama.attention.head_count` of 0"),
        ("llama.attention.head_count_kv", [2, 1], "llama.attention.head_count_kv"),
        ("llama.attention.head_count_kv", 1, "blk.0.attn_k.weight"),
        ("llama.rope.dimension_count", 32, "llama.rope.dimension_count"),
        ("llama.rope.scaling.type", "longrope", "llama.rope.scaling.type"),
        ("llama.rope.freq_base", "high", "llama.rope.freq_base"),
        ("llama.pooling_type", 1, "llama.pooling_type"),
        ("llama.block_count", 1, "the tensor blk.1."),
        ("llama.block_count", 2**31 - 1, "llama.block_count"),
        ("llama.embedding_length", None, "lacks the key `llama.embedding_length`"),
    ],
)
def test_a_key_that_we_would_not_honour(key, value, message, llama, tmp_path):
    with pytest.raises(LoadError, match=message):
        opened(rewritten(llama, tmp_path / "edited.gguf", {key: value}))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.ffn_up.scale", ONES, "the tensor blk.0.ffn_up.scale, which is not supported"),
        ("cls.output.weight", ONES, "the tensor cls.output.weight, which is not supported"),
        ("blk.0.post_attention_norm.weight", ONES, "which is not supported"),
        ("blk.0.attn_q_norm.weight", ONES, "left over: model.layers.0.self_attn.q_norm.weight"),
        ("blk.1.ffn_down.weight", None, "missing: decoder.layers.1.mlp.down_proj.weight"),
        ("blk.1.ffn_norm.weight", ONES[:128], r"has the shape \[128\]"),
        ("blk.1.ffn_norm.weight", ONES.astype(np.float64), "has tensors in F64"),
        ("rope_freqs.weight", ONES, "is not 32 numbers above 0"),
    ],
)
def test_a_tensor_that_does_not_fit(name, values, message, llama, tmp_path):
    with pytest.raises(LoadError, match=message):
        Harness(rewritten(llama, tmp_path / "edited.gguf", tensors={name: values}))


def test_keys_that_llama_cpp_does_not_compute_by_change_nothing(gguf_files, tmp_path):
    source = gguf_files.converted("qwen3")
    keys = {
        "qwen3.tensor_data_layout": "Meta AI original pth",
        "qwen3.use_parallel_residual": True,
        "qwen3.vision.block_count": 27,
        "qwen3.mm.tokens_per_image": 256,
        "qwen3.attention.layer_norm_epsilon": 0.5,
        "qwen3.rope.scaling.yarn_attn_factor": 0.878,  # as DeepSeek-R1-0528-Qwen3-8B has it
        "quantize.imatrix.file": "/模型".encode()[:-1],
    }
    assert opened(rewritten(source, tmp_path / "a.gguf", keys)).read_config() == opened(source).read_config()


def test_another_type(gguf_files):
    with pytest.raises(LoadError, match=r"has tensors in IQ4_XS, such as blk\.0\..*only these types: F32"):
        opened(gguf_files.quantized("llama", "Q8_0", "--tensor-type", "ffn_up=iq4_xs"))


def test_a_big_endian_file(llama, tmp_path):
    with pytest.raises(LoadError, match="big-endian"):
        opened(rewritten(llama, tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG))


def test_a_file_that_is_cut_anywhere(llama, tmp_path):
    data = llama.read_bytes()
    header_size = gguf.GGUFReader(llama).data_offset
    path = tmp_path / "cut.gguf"
    for size in [*range(0, 32, 3), *range(32, header_size, 151), header_size, len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(LoadError, match="cut short"):
            opened(path)


def test_a_damaged_header_is_read_or_refused_but_raises_nothing_else(llama, tmp_path):
    header = llama.read_bytes()[: gguf.GGUFReader(llama).data_offset]
    generator = np.random.default_rng(0)
    path = tmp_path / "damaged.gguf"
    num_refused = 0
    for place in [*range(24), *generator.integers(len(header), size=150)]:
        with path.open("wb") as file:
            file.write(header[:place] + b"\xff" + header[place + 1 :])
            file.truncate(llama.stat().st_size)
        try:
            opened(path)
        except LoadError:
            num_refused += 1
    assert num_refused > 50


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_format": "safetensors"}, "`load_format` safetensors is not supported"),
        ({"load_format": "dummy"}, "`load_format` dummy is not supported"),
        ({"model_impl": "transformers"}, "`model_impl` transformers is not supported"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}, "MTP is not supported"),
        ({"hf_config_path": "org/name"}, "a GGUF file has its own config"),
        ({"quantization": "int8"}, "is in the format gguf"),
        ({"mmproj": "missing.gguf"}, "`mmproj` is missing.gguf, which is no file"),
    ],
)
def test_a_setting_that_cannot_apply(settings, message, gguf_files):
    with pytest.raises(LoadError, match=message):
        Harness(gguf_files.quantized("qwen2", "Q4_K_M"), **settings)
