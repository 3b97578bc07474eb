"""Every family against transformers, on tiny checkpoints, under the ways of scheduling a request."""

import math
import statistics
from dataclasses import replace
from functools import cache

import pytest

from despina import Engine
from despina.engine.layers.experts import FusedExperts
from despina.engine.ops import selection
from despina.engine.ops.self_test import compare_with_reference
from tests.support import cases as known
from tests.support.checkpoints import MEDIA_MODELS
from tests.support.harness import SMALL, Harness
from tests.support.media import picture
from tests.support.mixer_models import MIXER_MEDIA_MODELS
from tests.support.oracle import assert_output_matches
from tests.support.sound import melody

pytestmark = pytest.mark.device
CASES = known.CASES | known.MIXER_CASES
every_model = pytest.mark.parametrize("name", CASES)
every_media_model = pytest.mark.parametrize("name", MEDIA_MODELS | MIXER_MEDIA_MODELS)
STEPS = 12
# Each kind of cache has a model here. These get the tests of what only the cache and the scheduler decide.
MODEL_OF_EACH_CACHE = {
    "full attention": "llama",
    "windows and bidirectional spans": "gemma3",
    "chunked attention": "llama4",
    "cross-attention in some layers": "mllama",
    "cross-attention in all layers": "whisper",
    "positions on three axes": "qwen2_5_vl",
    "KV shared between layers": "gemma4_audio",
    "latents": "deepseek_v3",
    "the delta rule's states": "qwen3_5",
    "Mamba's states": "nemotron_h",
    "a convolution's states": "lfm2",
}
every_cache = pytest.mark.parametrize("name", MODEL_OF_EACH_CACHE.values())
SELF_TESTED = set()  # emulating the self-tests takes longer than the model


def compare_each_shape_once(name, ops, shapes):
    """An op's self-test reads only some fields of `shapes`, so many families share it."""
    fields = {
        "sample": ["dtype"],
        "attend": ["dtype", "block_size", "num_heads", "num_kv_heads", "head_size", "soft_cap"],
    }.get(name, vars(shapes))
    if (key := (name, *(getattr(shapes, field) for field in fields))) not in SELF_TESTED:
        compare_with_reference(name, ops, shapes)
        SELF_TESTED.add(key)


@pytest.fixture(scope="module")
def harness(tiny):
    return cache(lambda name: Harness(tiny(name)))


@every_model
def test_alone_and_in_a_mixed_batch(name, harness, oracle):
    for cases in [*([case] for case in CASES[name]), CASES[name]]:
        harness(name).check(harness(name).new_core(), cases, oracle(name), STEPS)


@every_model
def test_in_chunks_that_end_inside_blocks(name, harness, oracle):
    core = harness(name).new_core(2048 // 5, block_size=5, token_budget=7)
    harness(name).check(core, CASES[name], oracle(name), STEPS)


@every_model
def test_the_answers_are_varied_enough_to_show_a_fault(name, oracle):
    assert len({token for case in CASES[name] for token in oracle(name).answer(case, STEPS).token_ids}) >= 6


@every_cache
@pytest.mark.parametrize(
    ("block_size", "token_budgets"), [(5, (2, 5, 7, 16)), (1, (1, 6, 29)), (16, (3, 4, 13, 17, 64))], ids=str
)
def test_every_chunk_size(name, block_size, token_budgets, harness, oracle):
    for token_budget in token_budgets:
        core = harness(name).new_core(2048 // block_size, block_size, token_budget=token_budget)
        harness(name).check(core, CASES[name], oracle(name), STEPS)


@every_cache
@pytest.mark.parametrize(("prefix_caching", "token_budget"), [(True, 24), (True, 2048), (False, 24)])
def test_forced_preemption(name, prefix_caching, token_budget, harness, oracle):
    core = harness(name).tight_core(
        CASES[name], 2, spare_blocks=3, prefix_caching=prefix_caching, token_budget=token_budget
    )
    # Windows and recurrent states free blocks as they go, so there only more requests fill the pool.
    frees = [bool(group.kind.reach) for group in core.scheduler.limits.groups]
    extra = CASES[name][-1:] * 12 if all(frees) or (any(frees) and name in known.MIXER_CASES) else []
    harness(name).check(core, CASES[name] + extra, oracle(name), 3 * STEPS)
    assert core.scheduler.counts.num_preemptions > 0


@every_model
def test_a_second_round_comes_from_the_caches(name, harness, oracle):
    core = harness(name).new_core(1024, block_size=4)
    harness(name).check(core, CASES[name], oracle(name), STEPS)
    num_encoded = core.runner.encoder_cache.num_encoded
    harness(name).check(core, CASES[name], oracle(name), STEPS)
    unit = math.lcm(
        *(group.block_tokens for group in core.scheduler.limits.groups if group.kind.follows_text)
    )
    assert unit <= 24  # or short prompts would show nothing
    assert core.scheduler.counts.num_cached_tokens >= sum(
        len(harness(name).prompt(c).token_ids) - (4 if name in known.CASES else unit) for c in CASES[name]
    )
    assert core.runner.encoder_cache.num_encoded == num_encoded


@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl"])
def test_simultaneous_requests_compute_their_common_prefix_once(name, harness, oracle):
    first = CASES[name][0]
    cases = [replace(first, text=f"{first.text} {letter}") for letter in "bcfjkqvz"]
    prompts = [harness(name).prompt(case).token_ids for case in cases]
    num_common = next(at for at, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    core = harness(name).new_core(1024, block_size=4)
    harness(name).check(core, cases, oracle(name), 3)
    assert core.scheduler.counts.num_cached_tokens == 7 * (num_common // 4 * 4) > 0


@every_media_model
def test_one_prompt_with_other_media_gives_another_answer(name, harness, oracle):
    first = CASES[name][0]
    second = (
        replace(first, images=(picture(96, 96, 9),))
        if first.images
        else replace(first, audio=(melody(1.0, 9),))
    )
    expected = [oracle(name).answer(case, STEPS) for case in (first, second)]
    assert expected[0].prompt_ids == expected[1].prompt_ids
    assert (expected[0].logprobs[0] - expected[1].logprobs[0]).abs().max() > 0.1
    core = harness(name).new_core(1024, block_size=4)
    for cases in ([first], [second], [second, first]):
        harness(name).check(core, cases, oracle(name), STEPS)


@every_media_model
def test_an_item_is_encoded_once_however_it_is_cut(name, harness, oracle):
    core = harness(name).new_core(token_budget=3, prefix_caching=False)
    case = CASES[name][0]
    harness(name).check(core, [case, replace(case, text=case.text + " And why?")], oracle(name), STEPS)
    assert core.runner.encoder_cache.num_encoded == 1


@pytest.mark.parametrize("name", [*known.CASES, "glm4_moe", "qwen3_vl_moe", "qwen3_next", "nemotron_h"])
def test_on_the_kernels(name, tiny, oracle, kernels, monkeypatch):
    monkeypatch.setattr(selection, "compare_with_reference", compare_each_shape_once)
    harness = Harness(tiny(name))
    assert harness.model.ops.capturable
    harness.check(harness.new_core(token_budget=48), CASES[name][-2:], oracle(name), 3)


NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
UNCHUNKED = {"enable_chunked_prefill": False, "max_num_batched_tokens": 2}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(pytest.param(name, {}, id=f"{name}-default") for name in CASES),
        *(
            pytest.param(name, NO_CACHES, id=f"{name}-no caches")
            for name in ("idefics3", "mllama", "whisper")
        ),
        *(pytest.param(name, UNCHUNKED, id=f"{name}-unchunked") for name in ("gemma3", "mllama", "qwen3_5")),
    ],
)
def test_through_the_library(name, settings, tiny, oracle):
    with Engine(tiny(name), **SMALL, **settings) as engine:
        options = {"max_tokens": STEPS, "logprobs": 5, "ignore_eos": True}
        streams = [engine.stream(**case.request, **options) for case in CASES[name] * 2]
        for case, stream in zip(CASES[name] * 2, streams, strict=True):
            assert_output_matches(stream.result(), oracle(name).answer(case, STEPS))


@every_model
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("bfloat16", 0.4)])
def test_16_bit_types_stay_close(name, dtype, tolerance, tiny, oracle, harness):
    case = CASES[name][0]
    with Engine(tiny(name), **SMALL | {"dtype": dtype}) as engine:
        output = engine.generate(**case.request, max_tokens=STEPS, logprobs=5, ignore_eos=True)
    expected = oracle(name).score(case, output.token_ids)
    if not any(isinstance(module, FusedExperts) for module in harness(name).model.modules()):
        return assert_output_matches(output, expected, tolerance)
    # Rounding makes a router choose another expert for a few tokens, in transformers too.
    errors = [
        max(abs(entry.logprob - wanted[token_id]) for token_id, entry in step.items())
        for step, wanted in zip(output.logprobs, expected.logprobs, strict=True)
    ]
    assert statistics.median(errors) < tolerance
