"""Each family of text encoders equals transformers on a real GPU, in graphs and in larger steps."""

import pytest

from despina import Engine
from tests.support.more_encoders import both_states
from tests.support.text_encoders import CONTEXT, ENCODERS, TinyEncoder, cosines, random_inputs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "least_cosine"), [("float32", 0.99999), ("bfloat16", 0.99)])
@pytest.mark.parametrize("name", ENCODERS)
def test_each_tokens_state_is_near_that_of_transformers(name, dtype, least_cosine, tmp_path):
    tiny = TinyEncoder(name, tmp_path)
    with Engine(tmp_path, dtype=dtype) as engine:
        for lengths in ([1], [13, 1, 22, 5], [CONTEXT, 1, 27, 9] * 50):
            assert cosines(*both_states(engine, tiny, random_inputs(lengths))).min() > least_cosine
