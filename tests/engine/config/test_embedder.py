"""Folders as sentence-transformers saves them: version 6, and the versions that wrote most published ones."""

import json
import shutil

import pytest
import torch

from despina import Engine, InvalidRequest, LoadError
from tests.support.cases import CASES
from tests.support.harness import SMALL, embed

OLD_TYPES = "sentence_transformers.models.{}".format
TRANSFORMER, POOLING, DENSE, NORMALIZE = map(OLD_TYPES, ["Transformer", "Pooling", "Dense", "Normalize"])
NEW_TYPES = [
    "sentence_transformers.base.modules.transformer.Transformer",
    "sentence_transformers.sentence_transformer.modules.pooling.Pooling",
    "sentence_transformers.base.modules.normalize.Normalize",
]
USUAL = [TRANSFORMER, POOLING, NORMALIZE]
POOLING_FILE, MODEL_FILE = "1_Pooling/config.json", "config_sentence_transformers.json"


def switches(*modes):
    names = ["cls_token", "mean_tokens", "max_tokens", "weightedmean_tokens", "lasttoken"]
    return {"word_embedding_dimension": 48} | {f"pooling_mode_{name}": name in modes for name in names}


def embedder(source, target, types, files):
    """A copy of a checkpoint with modules of `types`. But for `files`, it is set up as Qwen3-Embedding is."""
    folder = shutil.copytree(source, target / "embedder")
    modules = [
        {"idx": at, "name": str(at), "path": f"{at}_{one.rpartition('.')[2]}" if at else "", "type": one}
        for at, one in enumerate(types)
    ]
    model = {"prompts": {"query": "Query:"}, "default_prompt_name": None, "similarity_fn_name": "cosine"}
    usual = {"modules.json": modules, POOLING_FILE: switches("lasttoken"), MODEL_FILE: model}
    for name, content in (usual | files).items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("types", "files", "cause"),
    [
        (USUAL, {POOLING_FILE: switches("mean_tokens")}, "pooling by mean_tokens"),
        (USUAL, {POOLING_FILE: switches("cls_token", "lasttoken")}, "pooling by cls_token and lasttoken"),
        (USUAL, {POOLING_FILE: switches()}, "pooling by mean"),
        (NEW_TYPES, {POOLING_FILE: {"embedding_dimension": 48, "pooling_mode": "cls"}}, "pooling by cls"),
        (NEW_TYPES, {POOLING_FILE: {"pooling_mode": ["lasttoken", "max"]}}, "pooling by lasttoken and max"),
        (USUAL, {POOLING_FILE: None}, "lacks 1_Pooling/config.json"),
        ([TRANSFORMER, POOLING, DENSE, NORMALIZE], {}, "a Dense module"),
        ([TRANSFORMER, DENSE], {}, "a Dense module"),
        (["custom_st.Transformer", POOLING], {}, "a custom_st.Transformer module"),
        (USUAL[:2], {MODEL_FILE: {"similarity_fn_name": "dot"}}, "compared by dot"),
        (
            USUAL,
            {MODEL_FILE: {"prompts": {"a": "Query:"}, "default_prompt_name": "a"}},
            "default_prompt_name",
        ),
        (USUAL, {MODEL_FILE: {"truncate_dim": 8}}, "truncate_dim"),
        (USUAL, {"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
        (NEW_TYPES, {"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "chat template"),
        (USUAL, {"modules.json": {"type": 3}}, "cannot read .*modules.json"),
    ],
)
def test_an_embedder_with_other_vectors_than_ours_is_refused_by_name(types, files, cause, tiny, tmp_path):
    with pytest.raises(LoadError, match=cause):
        Engine(embedder(tiny("qwen3"), tmp_path, types, files), **SMALL)


@pytest.mark.parametrize(
    ("types", "files"),
    [
        (USUAL, {}),
        (NEW_TYPES, {POOLING_FILE: {"embedding_dimension": 48, "pooling_mode": "lasttoken"}}),
        ([TRANSFORMER, "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"], {}),
    ],
)
def test_an_embedder_of_the_last_token_and_a_reranker_are_served(types, files, tiny, oracle, tmp_path):
    token_ids = [5, 80, 17, 33]
    state = oracle("qwen3").model.base_model(torch.tensor([token_ids])).last_hidden_state[0, -1]
    with Engine(embedder(tiny("qwen3"), tmp_path, types, files), **SMALL) as engine:
        torch.testing.assert_close(embed(engine, token_ids), state / state.norm(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("key", "pooling"), [("runner", switches("mean_tokens")), ("task", None)])
def test_loaded_to_generate_it_refuses_only_embeddings(key, pooling, tiny, oracle, tmp_path):
    folder = embedder(tiny("qwen3"), tmp_path, USUAL, {POOLING_FILE: pooling})
    case = CASES["qwen3"][0]
    with Engine(folder, **SMALL, **{key: "generate"}) as engine:
        with pytest.raises(InvalidRequest, match=r"modules\.json.*pooling"):
            embed(engine, [5, 80])
        output = engine.generate(case.text, max_tokens=4, ignore_eos=True)
    assert output.token_ids == oracle("qwen3").answer(case, 4).token_ids
