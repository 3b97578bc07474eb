import pytest
from safetensors.torch import load_file, save_file

from despina.errors import LoadError
from tests.support.cases import CASES
from tests.support.checkpoints import edited_copy
from tests.support.harness import Harness
from tests.support.oracle import Case


def test_a_vocabulary_and_merges_are_tokenizer_enough(tiny):
    assert not (tiny("opt") / "tokenizer.json").exists()
    harness = Harness(tiny("opt"))
    tokenizer = harness.builder.tokenizer
    for text in ("the", "</s>the"):
        assert harness.prompt(Case(text)).token_ids == [2, tokenizer.token_id("the")]
    assert tokenizer.eos_id == 2 and 2 in tokenizer.special_ids


@pytest.mark.parametrize("name", ["opt", "opt_350m"])
def test_weights_load_with_no_prefix_and_a_stored_head(name, tiny, oracle, tmp_path):
    file = edited_copy(tiny(name), tmp_path, "config.json") / "model.safetensors"
    weights = {key.removeprefix("model."): weight.clone() for key, weight in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["decoder.embed_tokens.weight"].clone()}, file)
    harness = Harness(tmp_path)
    assert harness.model.decoder.lm_head is None
    harness.check(harness.new_core(), CASES[name], oracle(name), 12)


@pytest.mark.parametrize(
    ("key", "value"), [("_remove_final_layer_norm", True), ("layer_norm_elementwise_affine", False)]
)
def test_a_variant_that_we_lack_is_refused_by_name(key, value, tiny, tmp_path):
    with pytest.raises(LoadError, match=key):
        Harness(edited_copy(tiny("opt"), tmp_path, "config.json", **{key: value}), model_impl="despina")
