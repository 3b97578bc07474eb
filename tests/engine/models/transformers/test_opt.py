"""OPT in both of its layouts. test_parity.py has the plain comparisons with transformers."""

import pytest
from safetensors.torch import load_file, save_file

from despina import Engine, InvalidRequest
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness, embed, run_prompts
from tests.support.oracle import Case, assert_matches, assert_output_matches


def test_a_vocabulary_and_merges_are_tokenizer_enough(tiny):
    assert not (tiny("opt") / "tokenizer.json").exists()
    harness = Harness(tiny("opt"))
    tokenizer = harness.builder.tokenizer
    for text in ("the", "</s>the"):
        assert harness.prompt(Case(text)).token_ids == [2, tokenizer.token_id("the")]
    assert tokenizer.eos_id == 2 and 2 in tokenizer.special_ids


@pytest.mark.parametrize("model_impl", ["despina", "vllm"])
def test_stored_settings_that_ask_for_a_family_of_ours_get_transformers_code(model_impl, tiny, caplog):
    settings = parse_settings({"model": str(tiny("opt")), "model_impl": model_impl})
    assert load_family(Checkpoint.open(settings)).backend_name == "transformers"
    assert f"runs in transformers' code, although `model_impl` is {model_impl}" in caplog.text


@pytest.mark.parametrize("name", ["opt", "opt_350m"])
def test_weights_load_with_no_prefix_and_a_stored_head(name, tiny, oracle, tmp_path):
    file = edited_copy(tiny(name), tmp_path, "config.json") / "model.safetensors"
    weights = {key.removeprefix("model."): weight.clone() for key, weight in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["decoder.embed_tokens.weight"].clone()}, file)
    harness = Harness(tmp_path)
    harness.check(harness.new_core(), TEXT_CASES, oracle(name), 12)


@pytest.mark.parametrize("name", ["opt", "opt_350m"])
def test_an_adapter_gives_pefts_answer(name, tiny, tmp_path):
    case = TEXT_CASES[0]
    adapted = adapted_oracle(tiny(name), tmp_path, 0)
    harness = Harness(tiny(name), {"doll": tmp_path})
    (answer,) = run_prompts(harness.new_core(), [harness.prompt(case)], 4, adapters=[1])
    assert_matches(answer.token_ids, answer.logprobs, adapted.answer(case, 4))


def test_two_ranks_serve_it_though_transformers_has_no_plan(tiny, oracle):
    case = TEXT_CASES[0]
    with Engine(tiny("opt_350m"), **SMALL, tensor_parallel_size=2) as engine:
        output = engine.generate(case.text, max_tokens=4, logprobs=1, ignore_eos=True)
    assert_output_matches(output, oracle("opt_350m").answer(case, 4))


def test_an_embedding_of_the_350m_size_is_narrower_than_its_layers(tiny):
    with Engine(tiny("opt_350m"), **SMALL) as engine:
        assert len(embed(engine, [2, 5])) == 24
        with pytest.raises(InvalidRequest, match="this model's vectors have 24"):
            engine.embed([[2, 5]], dimensions=25)
