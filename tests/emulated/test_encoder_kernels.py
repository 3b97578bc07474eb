"""Encoders on the emulated GPU at real widths, with a relative bias, and in transformers' code."""

import numpy as np
import pytest

from tests.emulated.test_text_encoders import load, token_states
from tests.support.more_encoders import AnyEncoder
from tests.support.text_encoders import cosines, random_inputs

pytestmark = pytest.mark.usefixtures("short_loads")


def check_in_graphs_and_beyond(gpu, core, tiny, least_cosine):
    at_load = set(gpu.variants)
    num_waits = gpu.stream.num_waits
    for lengths, num_graphs in [([13, 1, 22, 5], 1), ([40, 1, 27, 9], 0)]:
        inputs = random_inputs(lengths)
        num_replays = gpu.stream.num_replays
        actual = token_states(core, inputs)
        assert gpu.stream.num_replays - num_replays == num_graphs
        expected = np.concatenate([tiny.states(token_ids) for token_ids in inputs])
        assert cosines(actual, expected).min() > least_cosine
    assert gpu.stream.num_waits == num_waits
    assert gpu.variants == at_load


def test_mpnet_adds_its_bias(gpu, tmp_path):
    tiny = AnyEncoder("MPNetModel", tmp_path)
    check_in_graphs_and_beyond(gpu, load(tmp_path), tiny, 0.9999)


@pytest.mark.parametrize(
    ("class_name", "changes"), [("ElectraModel", {"embedding_size": 32}), ("NomicBertModel", {})]
)
def test_an_encoder_in_transformers_code_gets_graphs(class_name, changes, gpu, tmp_path):
    tiny = AnyEncoder(class_name, tmp_path, **changes)
    core = load(tmp_path)
    assert core.stats().num_fallbacks == 0
    check_in_graphs_and_beyond(gpu, core, tiny, 0.9999)


@pytest.mark.parametrize(("width", "quantization"), [(384, None), (384, "int8"), (768, "fp8")])
def test_bert_has_no_slow_path_at_real_widths(width, quantization, gpu, tmp_path):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 12}
    tiny = AnyEncoder("BertModel", tmp_path, num_hidden_layers=1, **sizes)
    core = load(tmp_path, quantization=quantization)
    assert core.stats().num_fallbacks == 0
    check_in_graphs_and_beyond(gpu, core, tiny, 0.99)
