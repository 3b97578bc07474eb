import itertools

import gguf
import numpy as np
import pytest
import torch

from despina import LoadError
from despina.engine.gguf.model import QUANTIZED_TYPES
from despina.engine.quantization import gguf_blocks
from despina.engine.quantization.gguf_blocks import in_common_form, read_blocks, take_columns

HEIGHT = 5
WIDTH = 768


def random_blocks(name):
    """Return rows of random bytes whose values are all finite, and the library's reading of them."""
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    num_blocks = HEIGHT * WIDTH // block_size
    blocks = np.random.default_rng(0).integers(0, 256, (2 * num_blocks, block_bytes), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:2, 0] = (0, 1)  # the exponents of subnormal scales
    with np.errstate(all="ignore"):
        is_finite = (np.abs(gguf.quants.dequantize(blocks, kind)) < 1e30).all(axis=1)
    rows = blocks[is_finite][:num_blocks].reshape(HEIGHT, -1)
    return torch.from_numpy(rows), torch.from_numpy(gguf.quants.dequantize(rows, kind))


def assert_same_bits(weight, expected):
    assert torch.equal(weight.dequantize(torch.float32).view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
@pytest.mark.parametrize("columns", [slice(0, WIDTH), slice(256, 512), slice(384, WIDTH), slice(48, 304)])
def test_any_columns_have_the_bits_that_the_library_gives(name, columns, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_CHUNK", 2 * WIDTH)
    rows, expected = random_blocks(name)
    assert_same_bits(read_blocks("tensor", name, rows, columns), expected[:, columns])


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
@pytest.mark.parametrize("run", [8, 16, 128])
def test_reordered_columns_stay_codes_if_they_come_in_whole_groups(name, run):
    rows, expected = random_blocks(name)
    columns = np.arange(WIDTH).reshape(2, -1, run).swapaxes(0, 1).flatten()
    taken = take_columns(read_blocks("tensor", name, rows, slice(0, WIDTH)), columns)
    if run == 8:
        assert torch.equal(taken, expected[:, columns])
    else:
        assert_same_bits(taken, expected[:, columns].contiguous())


def test_any_two_types_have_a_common_form_that_changes_no_value():
    blocks = {name: random_blocks(name) for name in QUANTIZED_TYPES}
    for pair in itertools.combinations(QUANTIZED_TYPES, 2):
        forms = set()
        for name in pair:
            rows, expected = blocks[name]
            widened = in_common_form(read_blocks("tensor", name, rows, slice(0, WIDTH)), pair)
            assert torch.equal(widened.dequantize(torch.float32), expected), (name, pair)
            forms.add(widened.form)
        assert len(forms) == 1, pair


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_a_scale_that_is_no_number_is_refused(name):
    rows, _ = random_blocks(name)
    rows[3] = 255
    with pytest.raises(LoadError, match="the tensor ffn_up is damaged"):
        read_blocks("ffn_up", name, rows, slice(0, WIDTH))
