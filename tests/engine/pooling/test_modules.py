"""Checkpoints that sentence-transformers has saved, with that library as the oracle."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from despina import Engine, InvalidRequest, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from tests.support.cases import CASES
from tests.support.harness import SMALL
from tests.support.module_checkpoints import (
    QUERY,
    TEXTS,
    assert_close,
    module_list,
    recipe_of,
    save_with_library,
    switches,
    write_files,
)

MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
DENSE = "2_Dense/config.json"
MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
WITH_DENSE = module_list("Transformer", "Pooling", "Dense")
SIZES = {"in_features": 48, "out_features": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("modules")


@pytest.fixture(scope="module")
def expected(tiny, folder):
    return save_with_library(tiny, folder)


@pytest.fixture
def embedder(tiny, tmp_path):
    """Makes a checkpoint that is set up as Qwen3-Embedding is, but for the given files."""
    usual = {MODULES: module_list("Transformer", "Pooling", "Normalize"), POOLING: switches("lasttoken")}
    return lambda files: write_files(shutil.copytree(tiny("qwen3"), tmp_path / "model"), usual | files)


@pytest.mark.device
@pytest.mark.parametrize("name", ["all_modes", "prompts", "steps", "truncated", "template"])
def test_an_embedder_gives_the_librarys_vectors_and_similarities(name, folder, expected):
    with Engine(folder / name, **SMALL, max_num_batched_tokens=16) as engine:
        assert_close(engine.embed(TEXTS), expected[name]["plain"])
        assert_close(engine.embed(TEXTS, prompt_name="query"), expected[name]["queries"])
        assert_close(engine.score(QUERY, TEXTS), expected[name]["scores"])


def test_a_model_with_two_towers_keeps_its_projection_and_is_not_normalised(folder, expected):
    with Engine(folder / "towers", dtype="float32") as engine:
        assert_close(engine.embed(TEXTS), expected["towers"]["plain"])


def test_the_early_layout_is_read_with_its_lower_case_and_its_longest_sequence(folder, expected):
    with Engine(folder / "early", **SMALL) as engine:
        assert_close(engine.embed(TEXTS), expected["early"]["plain"])
        with pytest.raises(InvalidRequest, match="51 tokens, and the limit is 50"):
            engine.embed([[5] * 51])


def test_the_longest_sequence_of_a_new_checkpoint_is_its_tokenizers(folder, expected):
    assert recipe_of(folder / "all_modes").max_length == 60


def test_a_multi_vector_model_gives_the_librarys_rows_and_scores(folder, expected):
    with Engine(folder / "multi_vector", **SMALL) as engine:
        assert_close(np.concatenate(engine.embed_tokens(TEXTS)), expected["multi_vector"]["rows"])
        assert_close(engine.score(QUERY, TEXTS), expected["multi_vector"]["scores"])


def test_a_cross_encoder_on_an_encoder_gives_the_librarys_scores(folder, expected):
    with Engine(folder / "encoder", dtype="float32") as engine:
        assert_close(engine.score(QUERY, TEXTS), expected["encoder"]["scores"])


@pytest.mark.parametrize("name", ["capped_logit", "classifier", "pooled_score"])
def test_a_cross_encoder_gives_the_librarys_scores(name, folder, expected):
    with Engine(folder / name, **SMALL) as engine:
        assert_close(engine.score(QUERY, TEXTS), expected[name]["scores"])


@pytest.mark.device
def test_a_reranker_by_logits_uses_its_template_and_still_generates(folder, expected, oracle):
    case = CASES["qwen3"][0]
    with Engine(folder / "logit_score", **SMALL) as engine:
        assert_close(engine.score(QUERY, TEXTS), expected["logit_score"]["scores"])
        assert_close(engine.score(QUERY, TEXTS, prompt="Be kind"), expected["logit_score"]["prompted"])
        output = engine.generate(case.text, max_tokens=4, ignore_eos=True)
    assert output.token_ids == oracle("qwen3").answer(case, 4).token_ids


def test_random_weights_need_no_file_and_follow_the_seed(embedder):
    folder = embedder({MODULES: WITH_DENSE, DENSE: SIZES})
    vectors = []
    for _ in range(2):
        with Engine(folder, **SMALL, load_format="dummy", seed=3) as engine:
            vectors.append(engine.embed(["a"]))
    assert vectors[0].shape == (1, 8)
    assert vectors[0].all()
    np.testing.assert_array_equal(*vectors)


def outputs(method, name):
    return {"modality_config": {"text": {"method": method, "method_output_name": name}}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({MODULES: module_list("Transformer", "LSTM", "Pooling")}, "a LSTM module"),
        ({MODULES: module_list("StaticEmbedding"), "config.json": None}, "a StaticEmbedding module"),
        ({MODULES: module_list("custom_st.Transformer", "Pooling")}, "a custom_st.Transformer module"),
        ({MODULES: module_list("Pooling")}, "a Pooling module in the first place"),
        ({MODULES: module_list("Transformer", "Transformer")}, "a Transformer module after the first"),
        ({MODULES: {"type": 3}}, "cannot read .*modules.json"),
        ({MODULES: [{"type": "Dense", "path": "../other"}]}, "leaves the checkpoint's folder"),
        ({POOLING: None}, "lacks 1_Pooling/config.json"),
        ({POOLING: {"pooling_mode": "median"}}, "1_Pooling/config.json.*median"),
        ({POOLING: {"pooling_mode_attention": True}}, "pooling_mode_attention"),
        ({MODULES: WITH_DENSE, DENSE: SIZES | {"gated": True}}, "2_Dense/config.json.*gated"),
        ({MODULES: WITH_DENSE, DENSE: SIZES | {"in_features": 7}}, "for 7 features after .* 48"),
        ({MODULES: WITH_DENSE, DENSE: SIZES | {"activation_function": "torch.nn.PReLU"}}, "PReLU"),
        ({MODULES: WITH_DENSE, DENSE: SIZES | {"activation_function": "mine.Tanh"}}, "mine.Tanh"),
        ({MODULES: module_list("Transformer", "Dense"), "1_Dense/config.json": SIZES}, "reads `sentence_"),
        (
            {
                MODULES: module_list("Transformer", "Dense", "Pooling"),
                "1_Dense/config.json": SIZES | {"module_input_name": "token_embeddings"},
                "2_Pooling/config.json": {},
            },
            "a Pooling module after one that changes",
        ),
        (
            {
                MODULES: module_list("Transformer", "MultiVectorMask"),
                "1_MultiVectorMask/config.json": {"skiplist_words": ["."]},
            },
            "skiplist_words",
        ),
        ({MODEL: {"similarity_fn_name": "hamming"}}, "hamming"),
        ({MODEL: {"default_prompt_name": "query"}}, "default_prompt_name"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "fill-mask"),
        ({TRANSFORMER: {"transformer_task": "sequence-classification"}}, "without that head"),
        ({TRANSFORMER: outputs("forward", ["hidden_states", -2])}, "hidden_states"),
        ({TRANSFORMER: outputs("get_text_features", None)}, "an architecture that has none"),
        ({TRANSFORMER: {"query_expansion": {"length": 32}}}, "query_expansion"),
        ({TRANSFORMER: {"config_args": {"is_causal": False}}}, "config_args.is_causal"),
        ({TRANSFORMER: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "add_special_tokens"),
    ],
)
def test_what_we_lack_fails_the_load_by_name(files, cause, embedder):
    with pytest.raises(LoadError, match=cause):
        recipe_of(embedder(files))


@pytest.mark.parametrize("name", [MODULES, POOLING, MODEL, TRANSFORMER])
@pytest.mark.parametrize("content", [b"", b"[3]", b"\xff{"])
def test_a_broken_file_does_not_stop_a_model_that_is_only_to_generate(name, content, embedder):
    folder = embedder({})
    (folder / name).write_bytes(content)
    with pytest.raises(LoadError, match=f'cannot read .*{name}.*"runner": "generate"'):
        recipe_of(folder)
    assert name in recipe_of(folder, runner="generate").obstacle


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_files_may_be_saved_as_on_windows(encoding, embedder):
    folder = embedder({MODEL: {"prompts": {"query": "Frage über: "}}, TRANSFORMER: {"max_seq_length": 30}})
    as_published = recipe_of(folder)
    for name in (MODULES, POOLING, MODEL, TRANSFORMER):
        text = json.dumps(json.loads((folder / name).read_bytes()), indent=2, ensure_ascii=False)
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    assert recipe_of(folder) == as_published


@pytest.mark.parametrize(
    "options",
    [
        {"max_seq_length": 30.0, "do_lower_case": None, "backend": "torch"},
        {"model_args": {"add_pooling_layer": False, "safe_serialization": True, "max_length": 20}},
        {"processing_kwargs": {"audio": {"max_length": 20}}},
        {"max_seq_length": int(1e30), "tokenizer_args": {"model_max_length": 30}},
    ],
)
def test_an_option_that_changes_no_vector_is_passed_over(options, embedder):
    assert recipe_of(embedder({TRANSFORMER: {"max_seq_length": 30} | options})).max_length == 30


def test_a_copied_module_list_may_name_a_subfolder_that_is_not_there(embedder):
    first, *others = module_list("Transformer", "Pooling")
    assert "embed" in recipe_of(embedder({MODULES: [first | {"path": "0_Transformer"}, *others]})).heads


def test_a_classifier_ignores_the_files_of_the_embedder_that_it_was_trained_from(embedder):
    folder = embedder({MODEL: {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}})
    recipe = recipe_of(folder, hf_overrides={"architectures": ["Qwen3ForSequenceClassification"]})
    assert list(recipe.heads) == ["classify"]
    assert not recipe.prompts


def test_a_decoder_in_remote_code_needs_its_mask_named_and_gets_its_eos(embedder, tiny):
    """Stella and gte-Qwen2 are published so."""
    remote_code = {
        "config.json": {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Slow", "own.Fast"]}},
    }
    remote_code["tokenizer_config.json"] |= {"add_eos_token": True}
    base = tiny("qwen3")
    folder = embedder(
        {name: json.loads((base / name).read_text()) | remote_code[name] for name in remote_code}
    )
    with pytest.raises(LoadError, match=r"remote code \(modeling_qwen.*set `is_causal`"):
        recipe_of(folder)

    def token_ids(**values):
        family = load_family(Checkpoint.open(parse_settings({"model": str(folder), **values})))
        return family.load_tokenizer().encode("a cat")

    usual = hf.AutoTokenizer.from_pretrained(base)
    assert token_ids(runner="generate") == usual.encode("a cat")
    for is_causal in (False, True):
        overrides = {"is_causal": is_causal}
        assert "embed" in recipe_of(folder, hf_overrides=overrides).heads
        assert token_ids(hf_overrides=overrides) == usual.encode("a cat</s>", add_special_tokens=False)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (None, "lacks 2_Dense/model.safetensors"),
        ({"linear.bias": torch.ones(8)}, "lack linear.weight in 2_Dense"),
        ({"linear.weight": torch.ones(48, 8)}, r"\[48, 8\], but the config implies \[8, 48\]"),
        ({"linear.weight": torch.ones(8, 48), "linear.bias": torch.ones(8)}, "without a bias"),
    ],
)
def test_a_modules_weights_must_match_its_config(tensors, cause, embedder):
    folder = embedder({MODULES: WITH_DENSE, DENSE: SIZES | {"bias": False}})
    if tensors:
        save_file(tensors, folder / "2_Dense/model.safetensors")
    with pytest.raises(LoadError, match=cause):
        Engine(folder, **SMALL)


@pytest.mark.parametrize(
    ("settings", "files", "cause"),
    [
        ({"runner": "generate"}, {MODULES: module_list("Transformer", "LSTM")}, "a LSTM module"),
        ({"task": "generate"}, {POOLING: None}, "lacks 1_Pooling"),
        ({}, {MODULES: module_list("Transformer", "LogitScore")}, "lacks 1_LogitScore"),
    ],
)
def test_loaded_to_generate_it_refuses_only_embeddings(settings, files, cause, embedder, oracle):
    case = CASES["qwen3"][0]
    with Engine(embedder(files), **SMALL, **settings) as engine:
        with pytest.raises(InvalidRequest, match=rf"modules\.json.*{cause}"):
            engine.embed([[5, 80]])
        output = engine.generate(case.text, max_tokens=4, ignore_eos=True)
    assert output.token_ids == oracle("qwen3").answer(case, 4).token_ids


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[-1].content }}", "no place for a prompt"),
        ("{{ task }}{% for message in messages %}{{ message.content }}{% endfor %}", "the variable `task`"),
    ],
)
def test_a_template_that_would_write_another_prompt_is_refused(template, cause, folder, expected):
    engine = Engine(folder / "template", **SMALL, chat_template=template)
    with engine, pytest.raises(InvalidRequest, match=cause):
        engine.embed(TEXTS, prompt_name="query")
