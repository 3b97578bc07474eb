"""Text encoders in transformers' code give what they give alone, or are refused with the cause."""

import numpy as np
import pytest
import torch
from transformers.models.electra import modeling_electra

from despina import Engine
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.layers.spec import Shard
from despina.engine.models.registry import load_backend, load_family
from despina.errors import InvalidRequest, LoadError
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edited_copy
from tests.support.more_encoders import AnyEncoder, both_states, check_pairs, check_tags
from tests.support.text_encoders import cosines, random_inputs

# Together they have far more tokens than the model has positions.
INPUTS = random_inputs([5, 1, 40, 17, 1, 2, 33, 9, 16])
NARROW = {"embedding_size": 32}
EUROBERT = {"num_key_value_heads": 1, "mask_token_id": 4}
ENCODERS = {
    "ElectraForPreTraining": NARROW,
    "AlbertForMaskedLM": NARROW,
    "EuroBertForMaskedLM": EUROBERT,
    "NomicBertModel": {},
    "JinaEmbeddingsV3Model": {},
    "BertModel": {"chunk_size_feed_forward": 1},
    "XLMRobertaForMaskedLM": {},
    "ModernBertModel": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
CLASSIFIERS = {
    "Albert": NARROW,
    "Bert": {},
    "Camembert": {},
    "Data2VecText": {},
    "DistilBert": {"hidden_dim": 128},
    "Electra": NARROW,
    "Ernie": {},
    "EuroBert": EUROBERT | {"classifier_pooling": "mean"},
    "Gte": {},
    "JinaEmbeddingsV3": {},
    "NomicBert": {},
    "Roberta": {},
    "RobertaPreLayerNorm": {},
    "XLMRoberta": {},
    "XLMRobertaXL": {},
}


def load(folder, **settings):
    return Engine(folder, model_impl="transformers", dtype="float32", **settings)


@pytest.fixture(scope="module")
def electra(tmp_path_factory):
    return AnyEncoder("ElectraModel", tmp_path_factory.mktemp("electra"), **NARROW)


@pytest.mark.device
@pytest.mark.parametrize("class_name", ENCODERS)
def test_each_tokens_state_is_the_models_own(class_name, tmp_path):
    tiny = AnyEncoder(class_name, tmp_path, **ENCODERS[class_name])
    with load(tmp_path) as engine:
        np.testing.assert_allclose(*both_states(engine, tiny, INPUTS), atol=1e-4)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_each_known_classifier_gives_the_models_own_logits(name, tmp_path):
    for_pairs = AnyEncoder(f"{name}ForSequenceClassification", tmp_path / "pairs", **CLASSIFIERS[name])
    with load(for_pairs.folder) as engine:
        check_pairs(engine, for_pairs)
    for_tags = AnyEncoder(f"{name}ForTokenClassification", tmp_path / "tags", **CLASSIFIERS[name])
    with load(for_tags.folder) as engine:
        check_tags(engine, for_tags, INPUTS[:4])


def test_a_type_with_no_family_of_ours_needs_no_setting_and_is_quantised_at_load(electra):
    with Engine(electra.folder, device="cpu", quantization="int8") as engine:
        actual, expected = both_states(engine, electra, INPUTS)
        with pytest.raises(InvalidRequest, match="embed"):
            engine.generate("Hello")
    assert cosines(actual, expected).min() > 0.99
    assert np.abs(actual - expected).max() > 1e-3


def test_remote_code_is_passed_over_only_where_transformers_has_taken_it_in(electra, tmp_path):
    remote = {"AutoModel": "modeling_own.OwnModel"}
    with pytest.raises(LoadError, match="remote code"):
        load(edited_copy(electra.folder, tmp_path / "electra", "config.json", auto_map=remote))
    nomic = AnyEncoder("NomicBertModel", tmp_path / "nomic", auto_map=remote)
    with load(nomic.folder) as engine:
        np.testing.assert_allclose(*both_states(engine, nomic, INPUTS), atol=1e-4)


@pytest.mark.parametrize(
    ("class_name", "changes", "cause"),
    [
        ("DebertaV2Model", {}, "does not call transformers' attention interface"),
        ("LongformerModel", {"attention_window": 8}, "does not call transformers' attention interface"),
        ("XmodModel", {}, "needs each text's language"),
        ("MobileBertModel", NARROW, "mixes tokens outside attention"),
        # It scales its embeddings by the share of mask tokens, which it would count over the whole step.
        (
            "EsmModel",
            {"token_dropout": True, "mask_token_id": 4, "position_embedding_type": "rotary"},
            "differ",
        ),
        ("ElectraModel", NARROW | {"position_embedding_type": "relative_key"}, "`position_embedding_type`"),
        ("EuroBertForSequenceClassification", EUROBERT, "`classifier_pooling` is 'late'"),
        ("EsmForSequenceClassification", {}, "its classifier is not supported"),
    ],
)
def test_what_cannot_be_packed_is_refused_with_the_cause(class_name, changes, cause, tmp_path):
    AnyEncoder(class_name, tmp_path, **changes)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path)


def test_the_proof_notices_a_model_that_counts_its_positions_otherwise(electra, monkeypatch):
    own_forward = modeling_electra.ElectraEmbeddings.forward

    def from_two(embeddings, input_ids, position_ids, **others):
        if position_ids is None:
            position_ids = embeddings.position_ids[:, 2 : 2 + input_ids.shape[1]]
        return own_forward(embeddings, input_ids=input_ids, position_ids=position_ids, **others)

    monkeypatch.setattr(modeling_electra.ElectraEmbeddings, "forward", from_two)
    with pytest.raises(LoadError, match="hidden states differ from its own forward pass's"):
        load(electra.folder)


def test_an_adapter_changes_only_its_own_requests(tmp_path):
    """It was trained under a head, and adapts that and the pooler too."""
    base = AnyEncoder("BertForPreTraining", tmp_path / "base")
    adapted = AnyEncoder("BertForPreTraining", tmp_path / "model")
    save_adapter(adapted.model, tmp_path / "adapters" / "a", seed=1, target_modules="all-linear")
    expected = adapted.states(INPUTS[0])
    assert np.abs(expected - base.states(INPUTS[0])).max() > 0.1
    with load(base.folder, enable_lora=True, runtime_lora_dir=str(tmp_path / "adapters")) as engine:
        engine.load_lora_adapter("a", str(tmp_path / "adapters" / "a"))
        actual, *_ = engine.embed_tokens(INPUTS, use_activation=False, lora_name="a")
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        np.testing.assert_allclose(*both_states(engine, base, INPUTS), atol=1e-4)


def size_of(folder, shard=Shard(), **values):
    family = load_family(Checkpoint.open(Settings(model=str(folder), **values)))
    return load_backend(family).size(torch.float32, shard)


def test_a_plan_counts_the_weights_and_refuses_what_a_load_would(electra, tmp_path):
    num_bytes = sum(weight.nbytes for weight in electra.model.parameters())
    assert size_of(electra.folder).weight_bytes == num_bytes
    assert size_of(electra.folder, quantization="int8").weight_bytes < num_bytes / 2
    with pytest.raises(LoadError, match="`tensor_parallel_size`"):
        size_of(electra.folder, Shard(0, 2))
    AnyEncoder("DebertaV2Model", tmp_path)
    with pytest.raises(LoadError, match="does not call transformers' attention interface"):
        size_of(tmp_path)
