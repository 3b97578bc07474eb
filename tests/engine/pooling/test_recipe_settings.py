"""vLLM's `pooler_config`, `convert` and `task`, and the keys of a config that say how to pool."""

import pytest
import torch
import torch.nn.functional as F

from despina import Engine, InvalidRequest, LoadError
from despina.engine.config.settings import parse_settings
from tests.support.harness import SMALL
from tests.support.module_checkpoints import assert_close, recipe_of

TOKEN_IDS = [5, 80, 17, 33]
MATRYOSHKA = {"is_matryoshka": True, "matryoshka_dimensions": [8, 16]}
CLASSIFIER = {"architectures": ["Qwen3ForSequenceClassification"]}
ONE_LABEL = {"id2label": {"0": "good"}}


def test_the_pooling_type_the_size_the_norm_and_the_length_are_overridden(tiny, oracle):
    config = {"pooling_type": "mean", "normalize": False, "dimensions": 16, "max_embed_len": 4}
    with torch.no_grad():
        states = oracle("qwen3").model.base_model(torch.tensor([TOKEN_IDS])).last_hidden_state
    mean = states.mean(dim=1)
    with Engine(tiny("qwen3"), **SMALL, override_pooler_config=config, hf_overrides=MATRYOSHKA) as engine:
        assert_close(engine.embed([TOKEN_IDS]), mean[:, :16])
        assert_close(engine.embed([TOKEN_IDS], dimensions=8, use_activation=True), F.normalize(mean[:, :8]))
        with pytest.raises(InvalidRequest, match="trained only for 8, 16"):
            engine.embed([TOKEN_IDS], dimensions=12)
        with pytest.raises(InvalidRequest, match="the limit is 4"):
            engine.embed([[*TOKEN_IDS, 5]])


@pytest.mark.parametrize(
    ("settings", "first_task"),
    [
        ({"runner": "pooling", "convert": "embed"}, "embed"),
        ({"task": "score"}, "embed"),
        ({"pooler_config": {"task": "token_embed"}}, "token_embed"),
        ({"pooler_config": '{"pooling_type": "ALL"}'}, "token_embed"),
        ({"pooler_config": {"seq_pooling_type": "CLS", "tok_pooling_type": "ALL"}}, "embed"),
        ({"pooler_config": {"task": "token_embed"}, "override_pooler_config": {}}, "token_embed"),
        ({"pooler_config": [], "override_pooler_config": "{}"}, "embed"),
        ({"pooler_config": {"enable_chunked_processing": False, "step_tag_id": None}}, "embed"),
    ],
)
def test_the_settings_choose_the_default_task(settings, first_task, tiny):
    assert next(iter(recipe_of(tiny("qwen3"), **settings).heads)) == first_task


@pytest.mark.parametrize(
    "settings",
    [
        {"pooler_config": {"use_activation": False}},
        {"pooler_config": {"activation": False}},
        {"pooler_config": {"softmax": False, "normalize": False}},
        {"task": "reward"},
    ],
)
def test_each_spelling_turns_a_classifiers_activation_off(settings, tiny):
    assert not recipe_of(tiny("qwen3"), hf_overrides=CLASSIFIER, **settings).heads["classify"].is_activated


@pytest.mark.parametrize(
    ("config", "activation", "labels"),
    [
        ({}, "softmax", ("LABEL_0", "LABEL_1")),
        (ONE_LABEL, "sigmoid", ("good",)),
        (ONE_LABEL | {"problem_type": "regression"}, "identity", ("good",)),
        (
            {"problem_type": "multi_label_classification", "id2label": {"1": "b", "0": "a"}},
            "sigmoid",
            ("a", "b"),
        ),
        (ONE_LABEL | {"sbert_ce_default_activation_function": "torch.nn.Identity"}, "identity", ("good",)),
        (
            ONE_LABEL
            | {"problem_type": "regression", "sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}},
            "sigmoid",
            ("good",),
        ),
    ],
)
def test_the_config_names_a_classifiers_labels_and_activation(config, activation, labels, tiny):
    recipe = recipe_of(tiny("qwen3"), hf_overrides=CLASSIFIER | config)
    assert recipe.heads["classify"].activation == activation
    assert recipe.labels == labels


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"pooling_type": "STEP"}, "cannot be STEP"),
        ({"pooling_type": "MAX"}, "`pooling_type` cannot be 'MAX'"),
        ({"step_tag_id": 0}, "`step_tag_id` is not supported"),
        ({"returned_token_ids": [1]}, "`returned_token_ids` is not supported"),
        ({"enable_chunked_processing": True}, "`enable_chunked_processing` is not supported"),
        ({"task": "plugin"}, "`task` cannot be 'plugin'"),
        ({"normalise": True}, "did you mean `normalize`"),
        ({"pooling_type": "CLS", "seq_pooling_type": "MEAN"}, "only one of `pooling_type` and"),
        ({"use_activation": True, "normalize": False}, "only one of `use_activation` and"),
        ({"logit_sigma": 0}, "cannot be 0"),
    ],
)
def test_an_entry_that_we_lack_is_refused_before_the_model_is_read(config, cause):
    with pytest.raises(LoadError, match=f"`pooler_config`.*{cause}"):
        parse_settings({"model": "unread", "pooler_config": config})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"convert": "classify"}, "`convert` classify needs .*classifier_from_token"),
        ({"task": "reward"}, "`task` reward needs"),
        ({"pooler_config": {"task": "classify"}}, "has only embed and token_embed"),
        ({"pooler_config": {"logit_bias": 1}}, "logit_mean"),
        ({"pooler_config": {"softmax": True}}, "softmax"),
        ({"pooler_config": {"dimensions": 49}}, "vectors have 48"),
        ({"pooler_config": {"dimensions": 12}, "hf_overrides": MATRYOSHKA}, "only for 8, 16"),
        ({"pooler_config": {"dimensions": 8}, "override_pooler_config": {"dimensions": 4}}, "only one of"),
        ({"hf_overrides": {"matryoshka_dimensions": "8"}}, "a list of sizes"),
        ({"hf_overrides": CLASSIFIER, "convert": "embed"}, "has only classify"),
        ({"hf_overrides": CLASSIFIER, "runner": "generate"}, "gives only vectors or scores"),
        ({"hf_overrides": CLASSIFIER | {"sbert_ce_default_activation_function": "torch.nn.Tanh"}}, "Tanh"),
        ({"hf_overrides": {"architectures": ["HF_ColBERT"], "model_type": "bert"}}, "HF_ColBERT projects"),
        ({"hf_overrides": {"classifier_from_token": ["a"]}}, "needs a `method`"),
        ({"hf_overrides": {"is_original_qwen3_reranker": True}}, "must list tokens"),
        ({"hf_overrides": {"classifier_from_token": ["a"], "method": "from_2_way_softmax"}}, "two tokens"),
    ],
)
def test_a_setting_that_the_model_has_no_head_for_is_refused(settings, cause, tiny):
    with pytest.raises(LoadError, match=cause):
        recipe_of(tiny("qwen3"), **settings)
