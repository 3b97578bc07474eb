"""CLIP, SigLIP, ColPali and ColQwen give transformers' vectors, for texts and images in one request."""

import numpy as np
import pytest

from despina import Engine
from tests.support.image_retrievers import LATE_INTERACTION, MIXED, TWO_TOWERS, Retriever

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("shared_decoders")]

TOLERANCE = 1e-4


@pytest.mark.parametrize("name", TWO_TOWERS)
def test_a_vector_for_each_input(name, tmp_path):
    reference = Retriever(name, tmp_path)
    with Engine(str(tmp_path), dtype="float32") as engine:
        vectors = engine.embed(MIXED)
    np.testing.assert_allclose(
        vectors, np.stack([reference.vector(given) for given in MIXED]), atol=TOLERANCE
    )


@pytest.mark.parametrize("name", LATE_INTERACTION)
def test_a_vector_for_each_token(name, tmp_path):
    reference = Retriever(name, tmp_path)
    with Engine(str(tmp_path), dtype="float32", kv_cache_memory_bytes=1 << 22) as engine:
        results = engine.embed_tokens(MIXED)
    for given, rows in zip(MIXED, results, strict=True):
        np.testing.assert_allclose(rows, reference.token_vectors(given), atol=TOLERANCE)
