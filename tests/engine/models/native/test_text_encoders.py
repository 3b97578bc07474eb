"""The families with no KV cache equal transformers, with inputs of all lengths packed into their steps."""

import logging
import shutil
import sys
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina import Engine
from despina.cli.main import main
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.registry import load_family
from despina.errors import InvalidRequest, LoadError
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edited_copy
from tests.support.ranks import engine_on_ranks
from tests.support.text_encoders import (
    CLASSIFIERS,
    CONTEXT,
    ENCODERS,
    PAD_ID,
    TAGGERS,
    TinyEncoder,
    cosines,
    random_inputs,
)

TOLERANCE = 1e-4
INPUTS = random_inputs([5, 1, CONTEXT, 17, 1, 2, 33, 9, 16])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return cache(lambda name: TinyEncoder(name, tmp_path_factory.mktemp("encoder")))


def load(folder, **settings):
    return Engine(folder, device="cpu", **settings)


def check_states(engine, tiny, **options):
    actual = engine.embed_tokens(INPUTS, use_activation=False, **options)
    for token_ids, rows in zip(INPUTS, actual, strict=True):
        np.testing.assert_allclose(rows, tiny.states(token_ids), atol=TOLERANCE)


@pytest.mark.parametrize("name", ENCODERS)
def test_each_tokens_state_is_that_of_transformers_and_vllms_token_is_pooled(name, encoder):
    tiny = encoder(name)
    with load(tiny.folder) as engine:
        check_states(engine, tiny)
        vectors = engine.embed(INPUTS)
        with pytest.raises(InvalidRequest, match=str(CONTEXT)):
            engine.embed(random_inputs([CONTEXT + 1]))
        with pytest.raises(InvalidRequest, match="embed"):
            engine.generate("Hello")
    is_decoder = hasattr(tiny.model.config, "num_key_value_heads")
    rows = np.stack([tiny.states(token_ids)[-1 if is_decoder else 0] for token_ids in INPUTS])
    np.testing.assert_allclose(vectors, rows / np.linalg.norm(rows, axis=1, keepdims=True), atol=TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 8},  # most inputs exceed it
        {"max_num_batched_tokens": 2**30, "max_num_seqs": 3},  # a scratch for so many would not fit
        {"max_num_seqs": 2, "block_size": 5, "num_gpu_blocks_override": 1},
    ],
    ids=str,
)
def test_no_limit_on_a_step_splits_an_input(settings, encoder):
    tiny = encoder("modernbert")
    with load(tiny.folder, **settings) as engine:
        check_states(engine, tiny)


def test_the_reference_ops_give_the_same_states(encoder, monkeypatch):
    monkeypatch.setenv("DESPINA_OPS", "reference")
    tiny = encoder("modernbert")
    with load(tiny.folder) as engine:
        check_states(engine, tiny)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_pairs_get_the_logits_of_transformers(name, encoder):
    tiny = encoder(name)
    query = "Why is it?"
    documents = ["x", "It is the light.", "Because of that thing"]
    with load(tiny.folder) as engine:
        actual = engine.classify(documents, query, use_activation=False)
    for document, logits in zip(documents, actual, strict=True):
        pair = tiny.tokenizer(query, document, return_tensors="pt")
        np.testing.assert_allclose(logits, tiny.model(**pair).logits[0], atol=TOLERANCE)


def test_a_bidirectional_classifier_does_not_drop_the_pads_that_other_tokens_see(encoder):
    with load(encoder("llama pairs").folder) as engine, pytest.raises(InvalidRequest, match="pad_token_id"):
        engine.classify([[7, 8, PAD_ID]])


@pytest.mark.parametrize("name", TAGGERS)
def test_each_token_gets_the_logits_of_transformers(name, encoder):
    tiny = encoder(name)
    with load(tiny.folder) as engine:
        actual = engine.classify_tokens(INPUTS, use_activation=False)
    for token_ids, logits in zip(INPUTS, actual, strict=True):
        np.testing.assert_allclose(logits, tiny.model(torch.tensor([token_ids])).logits[0], atol=TOLERANCE)


def test_nvidias_bidirectional_llama_pools_as_its_config_says(encoder, tmp_path):
    tiny = encoder("llama")
    changes = {
        "model_type": "llama_bidirec",
        "architectures": ["LlamaBidirectionalModel"],
        "auto_map": {"AutoConfig": "llama_bidirectional_model.LlamaBidirectionalConfig"},
        "is_causal": None,
        "pooling": "cls",
    }
    folder = edited_copy(tiny.folder, tmp_path, "config.json", **changes)
    with load(folder) as engine:
        vectors = engine.embed(INPUTS, use_activation=False)
    np.testing.assert_allclose(vectors, [tiny.states(token_ids)[0] for token_ids in INPUTS], atol=TOLERANCE)
    with pytest.raises(LoadError, match="`pooling`"):
        load(folder, hf_overrides={"pooling": "weighted_avg"})


def test_nvidias_bidirectional_reranker_scores_the_mean(encoder, tmp_path):
    tiny = encoder("llama pairs")
    changes = {
        "model_type": "llama_bidirec",
        "architectures": ["LlamaBidirectionalForSequenceClassification"],
        "is_causal": None,
        "pooling": "avg",
        "temperature": 0.5,
    }
    folder = edited_copy(tiny.folder, tmp_path, "config.json", **changes)
    with load(folder) as engine:
        logits = engine.classify(INPUTS, use_activation=False)
    means = np.stack([tiny.states(token_ids).mean(axis=0) for token_ids in INPUTS])
    np.testing.assert_allclose(logits, means @ tiny.model.score.weight.numpy().T / 0.5, atol=TOLERANCE)
    with pytest.raises(LoadError, match="`temperature`"):
        load(folder, hf_overrides={"temperature": 0})


def with_weights(tiny, folder, change):
    shutil.copytree(tiny.folder, folder, dirs_exist_ok=True)
    file = folder / "model.safetensors"
    save_file(change(load_file(tiny.folder / file.name)), file)
    return folder


def test_the_first_checkpoints_names_for_the_norms_are_read(encoder, tmp_path):
    def renamed(weights):
        old = {"bert.embeddings.position_ids": torch.arange(CONTEXT)[None]}
        for name, weight in weights.items():
            old[name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = weight
        return old

    tiny = encoder("bert pretraining")
    with load(with_weights(tiny, tmp_path, renamed)) as engine:
        check_states(engine, tiny)


def test_a_head_that_we_do_not_know_is_not_dropped(encoder, tmp_path):
    projection = {"linear.weight": torch.ones(8, 64)}
    folder = with_weights(encoder("bert"), tmp_path, lambda weights: weights | projection)
    with pytest.raises(LoadError, match=r"linear\.weight"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("xlm-roberta", {"auto_map": {"AutoModel": "modeling_lora.XLMRobertaLoRA"}}, "auto_map.AutoModel"),
        ("modernbert pairs", {"classifier_activation": "relu6"}, "classifier_activation"),
        ("embeddinggemma", {"is_causal": True}, "is_causal"),
        ("llama", {"is_causal": None, "use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(name, changes, key, encoder, tmp_path):
    folder = edited_copy(encoder(name).folder, tmp_path, "config.json", **changes)
    with pytest.raises(LoadError, match=f"`{key}`"):
        load(folder)


def test_a_bert_that_is_a_decoder_generates_in_transformers_code(encoder, tmp_path):
    source = encoder("bert").folder
    torch.manual_seed(0)
    model = hf.BertLMHeadModel(hf.AutoConfig.from_pretrained(source, is_decoder=True)).eval()
    model.save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="`is_decoder`"):
        load(tmp_path, model_impl="despina")
    with load(tmp_path) as engine:
        output = engine.generate(prompt_token_ids=INPUTS[0], max_tokens=1, temperature=0)
    assert output.token_ids == [model(torch.tensor([INPUTS[0]])).logits[0, -1].argmax()]


@pytest.mark.parametrize(("name", "model_impl"), [("sans_pos", "auto"), ("rope", "transformers")])
def test_modernbert_rotates_whatever_its_config_calls_that(name, model_impl, encoder):
    tiny = encoder("modernbert")
    with load(tiny.folder, model_impl=model_impl, hf_overrides={"position_embedding_type": name}) as engine:
        check_states(engine, tiny)


def test_embeddinggemmas_window_is_the_files_in_each_version_of_transformers(encoder, monkeypatch):
    family = load_family(Checkpoint.open(Settings(model=str(encoder("embeddinggemma").folder))))
    assert family.decoder_spec().sliding_window == 3
    as_saved = family.config.to_dict()
    monkeypatch.setattr(type(family.config), "to_dict", lambda _: as_saved)
    family.config.sliding_window = 4  # as in 5.17, whose bound is exclusive
    assert family.decoder_spec().sliding_window == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_cache_dtype", "fp8"),
        ("speculative_config", {"method": "ngram", "num_speculative_tokens": 2}),
        ("max_model_len", CONTEXT + 1),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(key, value, encoder):
    with pytest.raises(LoadError, match=f"`{key}`"):
        load(encoder("roberta").folder, **{key: value})


def test_the_log_and_the_plan_say_that_there_is_no_cache(encoder, caplog, capsys, monkeypatch):
    folder = encoder("roberta").folder
    with caplog.at_level(logging.INFO, "despina"), load(folder):
        assert f"no KV cache, for inputs of up to {CONTEXT} tokens" in caplog.text
    monkeypatch.setattr(sys, "argv", ["despina", "plan", str(folder), "--gpu-memory", "8"])
    main()
    plan = capsys.readouterr().out
    assert "KV cache: none" in plan
    assert "7.4 GiB are left for other models" in plan


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_an_adapter_changes_only_its_own_requests(name, encoder, tmp_path):
    base = encoder(name)
    adapted = TinyEncoder(name, tmp_path / "model")
    save_adapter(adapted.model, tmp_path / "adapters" / "a", seed=1, target_modules="all-linear")
    assert np.abs(adapted.states(INPUTS[0]) - base.states(INPUTS[0])).max() > 0.1
    with load(base.folder, enable_lora=True, runtime_lora_dir=str(tmp_path / "adapters")) as engine:
        engine.load_lora_adapter("a", str(tmp_path / "adapters" / "a"))
        check_states(engine, adapted, lora_name="a")
        check_states(engine, base)


def test_a_classifier_refuses_adapters(encoder, tmp_path):
    with pytest.raises(LoadError, match="cannot change its classifier"):
        load(encoder("bert pairs").folder, enable_lora=True, runtime_lora_dir=str(tmp_path))


def test_two_ranks_give_the_same_states(encoder):
    tiny = encoder("xlm-roberta")
    with engine_on_ranks(tiny.folder) as engine:
        check_states(engine, tiny)


@pytest.mark.parametrize("name", ["bert", "modernbert", "embeddinggemma"])
@pytest.mark.parametrize(("kind", "least"), [("int8", 0.995), ("fp8", 0.95), ("int4", 0.85)])
def test_quantising_at_load_changes_the_states_a_little(name, kind, least, encoder):
    tiny = encoder(name)
    with load(tiny.folder, quantization=kind) as engine:
        actual = np.concatenate(engine.embed_tokens(INPUTS, use_activation=False))
    expected = np.concatenate([tiny.states(token_ids) for token_ids in INPUTS])
    assert np.abs(actual - expected).max() > 10 * TOLERANCE
    assert cosines(actual, expected).mean() > least


def test_real_vectors_hold_in_int8():
    texts = [
        "Hi",
        "Who wrote Hamlet?",
        "The committee met on Tuesday, and agreed to repair the bridge before the river rises. " * 4,
    ]
    vectors = []
    for quantization in (None, "int8"):
        with load("sentence-transformers/all-MiniLM-L6-v2", quantization=quantization) as engine:
            vectors.append(engine.embed(texts))
    assert cosines(*vectors).min() > 0.998  # one scale for each row would give 0.997
