"""What a layer of BERT-base makes an H100 launch."""

import pytest
import transformers as hf

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.registry import load_family
from tests.support.decode_launches import DecodeLaunches

QUERY = [16]
BATCH = [8] * 100 + [300] * 20  # too many tokens for a graph


def launches_of_a_layer(config_class, form, lengths, folder):
    counts = []
    for num_layers in (1, 2):
        config_class(num_hidden_layers=num_layers).save_pretrained(folder)
        family = load_family(Checkpoint.open(Settings(model=str(folder), load_format="dummy")))
        launches = DecodeLaunches(family, lambda path: form if ".layers." in path else None)
        counts.append(launches.count_for_texts(lengths))
    with_one, with_two = counts
    return with_two - with_one


@pytest.mark.parametrize("config_class", [hf.BertConfig, hf.MPNetConfig])
@pytest.mark.parametrize(("lengths", "num_attentions"), [(QUERY, 1), ([12, 500], 2), (BATCH, 2)])
def test_a_layer_in_16_bits(config_class, lengths, num_attentions, tmp_path):
    assert launches_of_a_layer(config_class, None, lengths, tmp_path) == {
        "aten::addmm": 4,
        "rotate_and_store_kernel": 1,
        "attention_kernel": num_attentions,
        "norm_kernel": 2,
        "activation_kernel": 1,
    }


@pytest.mark.parametrize("form", ["fp8", "w8a16"])
def test_a_quantised_product_applies_the_activation_of_a_query(form, tmp_path):
    launches = launches_of_a_layer(hf.BertConfig, form, QUERY, tmp_path)
    assert "activation_kernel" not in launches
    assert launches.total() <= 12
