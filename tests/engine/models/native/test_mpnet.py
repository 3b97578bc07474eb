"""MPNet equals transformers, also where texts start inside a page and distances pass the last bucket."""

import numpy as np
import pytest

from despina import Engine
from despina.errors import LoadError
from tests.support.more_encoders import AnyEncoder, both_states, check_pairs, check_tags
from tests.support.ranks import engine_on_ranks
from tests.support.text_encoders import random_inputs

CONTEXT = 200
INPUTS = [*random_inputs([5, 1, CONTEXT, 17, 2, 70]), [0, 9, 1, 1, 7, 2]]  # MPNet's pad token is always 1


@pytest.fixture(scope="module")
def mpnet(tmp_path_factory):
    return AnyEncoder(
        "MPNetForMaskedLM", tmp_path_factory.mktemp("mpnet"), max_position_embeddings=CONTEXT + 2
    )


@pytest.mark.device
def test_each_tokens_state_is_that_of_transformers(mpnet):
    with Engine(mpnet.folder, dtype="float32") as engine:
        np.testing.assert_allclose(*both_states(engine, mpnet, INPUTS), atol=1e-4)


def test_each_rank_adds_the_bias_of_its_own_heads(mpnet):
    with engine_on_ranks(mpnet.folder) as engine:
        np.testing.assert_allclose(*both_states(engine, mpnet, INPUTS), atol=1e-4)


def test_its_classifier_of_pairs(tmp_path):
    tiny = AnyEncoder("MPNetForSequenceClassification", tmp_path)
    with Engine(tmp_path, device="cpu") as engine:
        check_pairs(engine, tiny)


def test_its_classifier_of_tokens(tmp_path):
    tiny = AnyEncoder("MPNetForTokenClassification", tmp_path)
    with Engine(tmp_path, device="cpu") as engine:
        check_tags(engine, tiny, random_inputs([5, 1, 17]))


def test_a_number_of_buckets_that_transformers_ignores_is_refused(mpnet):
    with pytest.raises(LoadError, match="`relative_attention_num_buckets` is 64"):
        Engine(mpnet.folder, device="cpu", hf_overrides={"relative_attention_num_buckets": 64})
