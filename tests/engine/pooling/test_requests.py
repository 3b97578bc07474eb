"""Requests for vectors and scores on a decoder, through the library, with transformers as the oracle."""

import threading
import tracemalloc
from queue import SimpleQueue

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from despina import Engine, InvalidRequest
from despina.engine.config.recipe import Head
from despina.engine.frontend import frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.layers.pooler import Pooler
from despina.engine.pooling.inputs import PoolingCall
from despina.engine.pooling.scores import compare
from despina.engine.pooling.wire import EmbeddingRequest
from despina.engine.request import Pooling, Prompt, Request
from tests.support.harness import SMALL, Harness

pytestmark = pytest.mark.device

LENGTHS = (1, 2, 7, 16, 17, 50)
INPUTS = [np.random.default_rng(length).integers(5, 200, length).tolist() for length in LENGTHS]


@pytest.fixture(scope="module")
def engine(tiny):
    """Its steps are shorter than the longer inputs."""
    with Engine(
        tiny("llama"), **SMALL, max_num_batched_tokens=16, max_model_len=50, convert="embed"
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def states(oracle):
    def states_of(token_ids):
        with torch.no_grad():
            output = oracle("llama").model(torch.tensor([token_ids]), output_hidden_states=True)
        return output.hidden_states[-1][0]

    return states_of


class Table(list):
    """Stands for pandas' DataFrame, whose iterator gives the names of its columns."""

    columns = ("text",)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_inputs_in_chunks_beside_a_generation_and_again_from_the_cache(engine, states):
    options = {"prompt_token_ids": INPUTS[2], "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    alone = engine.generate(**options).token_ids
    for _ in range(2):
        stream = engine.stream(**options)
        vectors = engine.embed(INPUTS)
        by_token = engine.embed_tokens(INPUTS, dimensions=8)
        assert stream.result().token_ids == alone
        for token_ids, vector, rows in zip(INPUTS, vectors, by_token, strict=True):
            assert_close(vector, F.normalize(states(token_ids)[-1], dim=0))
            assert_close(rows, F.normalize(states(token_ids)[:, :8], dim=1))
    assert_close(engine.embed(INPUTS[:1], use_activation=False)[0], states(INPUTS[0])[-1])


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_input_is_truncated_only_on_request(engine, side):
    too_long = INPUTS[-1] + INPUTS[2]
    with pytest.raises(InvalidRequest, match=r"`input\[1\]`: the prompt is too long: it has 57 tokens"):
        engine.embed([INPUTS[0], too_long])
    kept = too_long[:50] if side == "right" else too_long[-50:]
    assert_close(
        engine.embed([too_long], truncate_prompt_tokens=-1, truncation_side=side), engine.embed([kept])
    )


def test_an_input_that_fills_a_small_pool_is_pooled(tiny, states):
    """The context is a token longer than the pool, since a last token that is generated needs no KV."""
    with Engine(tiny("llama"), **SMALL | {"num_gpu_blocks_override": 2, "block_size": 16}) as engine:
        with pytest.raises(InvalidRequest, match="it has 50 tokens, and the limit is 32"):
            engine.embed(INPUTS[-1:])
        (vector,) = engine.embed(INPUTS[-1:], truncate_prompt_tokens=-1, use_activation=False)
    assert_close(vector, states(INPUTS[-1][:32])[-1])


def test_an_empty_list_has_empty_results(engine):
    size = engine.embed(INPUTS[:1]).shape[1]
    assert engine.embed([]).shape == (0, size)
    assert engine.embed(iter([]), dimensions=8).shape == (0, 8)
    assert engine.score("a", []).shape == (0,)
    assert engine.rerank("a", []) == engine.embed_tokens([]) == []
    with pytest.raises(InvalidRequest, match="does not have the task"):
        engine.classify([])


def test_arrays_and_both_forms_of_the_options_are_taken(engine):
    assert_close(engine.embed(np.array(["a", "the"])), engine.embed(["a", "the"]))
    expected = engine.embed(INPUTS[2:3], dimensions=8, use_activation=False)
    assert_close(engine.embed(np.array(INPUTS[2:3]), dimensions=np.int64(8), use_activation=False), expected)
    assert_close(engine.embed(INPUTS[2:3], pooling_params={"dimensions": 8}, use_activation=False), expected)


def test_a_long_list_keeps_its_order(engine):
    order = np.random.default_rng(0).integers(0, 3, 700)
    assert_close(engine.embed(INPUTS[index] for index in order), engine.embed(INPUTS)[order])


def test_a_list_takes_little_more_memory_than_its_vectors(tiny):
    def peak_beyond_vectors(count):
        texts = ["the"] * count
        tracemalloc.start()
        vectors = engine.embed(texts)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - vectors.nbytes

    with Engine(tiny("llama"), **SMALL | {"max_num_seqs": 128}) as engine:
        # A request that is open takes over a kilobyte. An input that waits takes its list's few pointers.
        assert peak_beyond_vectors(4000) - peak_beyond_vectors(1000) < 3000 * 200


def test_writing_a_large_result_holds_up_no_other_request(engine, monkeypatch):
    monkeypatch.setattr(frontend, "_LARGE_RESULT_BYTES", 1000)
    request = EmbeddingRequest(input=INPUTS[-1:], task="token_embed")
    is_writing, may_end = threading.Event(), threading.Event()
    has_waited = SimpleQueue()

    def write(_):
        is_writing.set()
        has_waited.put(may_end.wait(20))

    engine._frontend.pool(PoolingCall(request, RawInput(""), SamplingParams()), write)
    assert is_writing.wait(60)
    engine.embed(INPUTS[:1])
    may_end.set()
    assert has_waited.get()


def test_a_model_that_is_only_known_to_generate_does_not_rank(tiny):
    with Engine(tiny("llama"), **SMALL) as engine, pytest.raises(InvalidRequest, match="`convert` embed"):
        engine.rerank("the", ["rain"])


def test_documents_are_ranked_by_the_cosine(engine):
    query, *documents = INPUTS
    cosines = engine.embed(documents) @ engine.embed([query])[0]
    assert_close(engine.score(query, documents), cosines)
    ranked = engine.rerank(query, documents, top_n=3)
    assert [entry.index for entry in ranked] == np.argsort(-cosines)[:3].tolist()
    assert_close([entry.score for entry in ranked], np.sort(cosines)[::-1][:3])


@pytest.mark.parametrize(
    ("comparison", "score"), [("cosine", 0.6), ("dot", 6), ("euclidean", -(17**0.5)), ("manhattan", -5)]
)
def test_each_similarity(comparison, score):
    assert compare(comparison, np.array([[2.0, 0]]), np.array([[3.0, 4]])) == pytest.approx(score)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("a text", {}, "`inputs` must be a list"),
        (None, {}, "`inputs` must be a list"),
        (Table(), {}, "`inputs` is a table"),
        ([bytearray(b"file")], {}, "takes no `image`"),
        ([memoryview(b"file")], {}, "takes no `image`"),
        (["a"], {"task": "retrieval.query"}, "`task` is no option"),
        (["a"], {"input": ["b"]}, "`input` is no option"),
        (["a"], {"pooling_params": 8}, "options are not valid"),
        ([[]], {}, r"`input\[0\]`: the prompt is empty"),
        ([[5], [99999]], {}, r"`input\[1\]`: .*outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        ([1.5], {}, r"`inputs\[0\]` must be a text"),
        ([{"txt": "a"}], {}, "unknown field `txt`"),
        (["a", "\ud800"], {}, r"`input\[1\]`: the text is not valid Unicode"),
        (["a"], {"prompt": "\ud800"}, "not valid"),
        (["a"], {"prompt_name": "question"}, "this model's prompts are: query, document"),
        ([[5]], {"prompt": "query: "}, "token ids cannot follow the prompt"),
        (["a"], {"truncate_prompt_tokens": 51}, "takes from 1 to 50 tokens"),
        (["a"], {"max_tokens_per_doc": 5}, "needs a `query`"),
        (["a"], {"temperature": 0}, "unknown field `temperature`"),
        (["a"], {"lora_name": "none"}, "LoRA feature is not enabled"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(engine, inputs, options, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.embed(inputs, **options)


def test_a_preempted_prompt_is_pooled_anew(tiny, states):
    harness = Harness(tiny("llama"))
    harness.model.pooler = Pooler({"embed": Head(size=0, modes=("mean",))}, {})
    core = harness.new_core(num_blocks=16, block_size=4, token_budget=8)
    # The two fill the pool, so the first one's next block is taken from the second, in mid-prompt.
    core.scheduler.add(Request(0, Prompt(INPUTS[2] + INPUTS[1] + INPUTS[0]), max_tokens=12))
    pooling = Pooling(is_activated=False, reads_all_tokens=True)
    core.scheduler.add(Request(1, Prompt(INPUTS[-1]), 1, pooling=pooling, reads_prefix_cache=False))
    results = []
    while core.scheduler.has_work:
        results += [token.pooled for token in core.step().tokens if token.request_id == 1]
    assert core.scheduler.counts.num_preemptions
    (pooled,) = results
    assert_close(pooled[0], states(INPUTS[-1]).mean(dim=0))
