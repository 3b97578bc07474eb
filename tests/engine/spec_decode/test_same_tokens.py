"""Whatever is proposed, every answer is the one without speculation."""

import json
import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from queue import SimpleQueue

import numpy as np
import pytest

from despina.engine.request import LogitBias, LogitsProcessors, Prompt, Request, Sampling, TokenFilter
from despina.engine.runner.recorder import cuda_recorder
from despina.engine.spec_decode.device_lookup import DeviceLookup
from despina.engine.spec_decode.draft_model import DraftModel
from despina.engine.spec_decode.draft_runner import DraftRunner
from despina.engine.spec_decode.lookup import GrammarProposer, NgramProposer
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import StepCost
from despina.engine.structured_output import grammar
from despina.engine.structured_output.compiler import GrammarCompiler
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import CONTEXT_LENGTH, GREEDY, Harness
from tests.support.replays import counting, run_again
from tests.support.shapes import DEVICE
from tests.support.speculation import FLAT, FREE, Scripted, assert_same, run

pytestmark = pytest.mark.device
GRAMMARS = [
    {"regex": "[a-d]{2,5} and then [x-z]{3} again [0-9]+"},
    {"choice": ["yes, of course", "yes, or no"]},
]


@pytest.fixture(scope="module")
def loaded(tiny):
    """A model's harness, and a function that gives a request a new matcher for its grammar."""

    @cache
    def load(name):
        harness, compiled = Harness(tiny(name)), SimpleQueue()
        tokenizer = harness.family.load_tokenizer()
        vocabulary = tokenizer.backend_tokenizer.to_str(), [tokenizer.eos_token_id]
        compiler = stack.enter_context(closing(GrammarCompiler(harness.settings, *vocabulary, compiled.put)))

        def with_matcher(request):
            if not (wanted := request.logits_processors and request.logits_processors.grammar):
                return request
            return compiler.add(request, wanted) or compiler.finish(compiled.get())[0][0]

        return harness, with_matcher, tokenizer.eos_token_id

    with ExitStack() as stack:
        yield load


def random_request(rng, id_, shared, eos):
    sampling = Sampling(
        temperature=rng.choice([0, 0.7, 1.5]),
        top_k=rng.choice([0, 0, 9]),
        seed=rng.getrandbits(40),
        frequency_penalty=rng.choice([0, 0, 1.5]),
        repetition_penalty=rng.choice([1, 1, 1.7]),
        num_logprobs=rng.choice([None, 0, 2]),
    )
    few, ends = tuple(rng.sample(range(250), 4)), frozenset([eos, *rng.sample(range(250), 6)])
    processors = rng.choice(
        [
            None,
            LogitsProcessors(grammar=json.dumps(rng.choice(GRAMMARS)).encode()),
            # After two of the last token, none is left to choose.
            LogitsProcessors(
                (TokenFilter(few, True),) * 2, bad_words=(few[:2], *((few[3], few[3], one) for one in few))
            ),
            LogitsProcessors(
                bias=LogitBias(np.array([eos]), np.array([9], np.float32)), min_tokens=7, end_token_ids=ends
            ),
        ]
    )
    prompt = shared[: rng.randint(0, len(shared))] + rng.choices(range(250), k=rng.randint(1, 12))
    return Request(id_, Prompt(prompt), rng.randint(1, 30), sampling, ends, logits_processors=processors)


def self_draft(harness, limits, num_blocks):
    """Draft with the model itself, on a pool of its own."""
    runner = DraftRunner(harness.model, num_blocks, limits.block_size, limits.max_num_reqs, CONTEXT_LENGTH)
    runner.pool.cells.fill_(float("nan"))
    return DraftModel(runner, replace(limits, num_blocks=num_blocks), FREE)


def speculate(core, proposers, drafter=None, count=5):
    cost = StepCost({1: 1, 64: 1}, min(64, core.scheduler.limits.token_budget))
    size = core.runner.model.decoder.spec.vocab_size
    core.speculator = Speculator(
        count, cost, proposers, drafter, size, can_roll_back=core.runner.can_roll_back
    )


@pytest.mark.parametrize(
    ("name", "num_seeds"),
    [("llama", 24), ("qwen2", 12), ("glm_moe_dsa", 8), ("qwen3_next", 12), ("nemotron_h", 8)],
)
def test_any_proposals_give_the_same_answers(name, num_seeds, loaded, monkeypatch):
    """qwen2 has a window, glm_moe_dsa an indexer, and the last two have recurrent states."""
    (harness, with_matcher, eos), totals = loaded(name), np.zeros(4, int)
    for seed in range(num_seeds):
        rng = random.Random(seed)
        shared = rng.choices(range(250), k=20)
        requests = [random_request(rng, id_, shared, eos) for id_ in range(rng.randint(1, 6))]
        expected = run(harness.new_core(prefix_caching=False), list(map(with_matcher, requests)))
        # Later turns find the earlier ones' output in the prefix cache, and nothing that was rejected.
        turns = [
            Request(
                10 + one.id,
                Prompt(one.prompt.token_ids + [token.token_id for token in expected[one.id][:-1]] + [3]),
                4,
            )
            for one in requests[:2]
        ]
        expected |= run(harness.new_core(prefix_caching=False), turns)
        block_size, budget = rng.choice([1, 3, 4, 16]), rng.choice([7, 16, 64])
        probe = harness.new_core(8, block_size, 4, budget).scheduler.limits
        num_blocks = int(probe.num_text_blocks(68, budget) * rng.choice([1, 1, 1.3, 4]))
        core = harness.new_core(num_blocks, block_size, 4, budget, rng.random() < 0.5, is_exact=True)
        drafter = self_draft(harness, core.scheduler.limits, num_blocks) if seed % 4 == 3 else None
        proposers = [GrammarProposer(), NgramProposer(1, 3), *([] if drafter else [Scripted(expected, rng)])]
        if seed % 4 == 2:
            drafter = DeviceLookup(core.runner.request_table, harness.model.device, 2, 3)
        speculate(core, proposers, drafter, rng.randint(1, 6))
        cancellations = {one.id: rng.randint(1, 9) for one in requests if rng.random() < 0.2}
        with monkeypatch.context() as patch:
            for constant in ("_PATIENCE_SECONDS", "_PATIENCE_PER_MASK") if seed % 5 == 1 else ():
                patch.setattr(grammar, constant, 0)  # so that steps go on without a bitmask
            arrivals = sorted(rng.randrange(8) for _ in requests)
            answers = run(core, list(map(with_matcher, requests)), arrivals, cancellations) | run(core, turns)
        for id_, wanted in expected.items():
            is_cut = len(answers[id_]) >= cancellations.get(id_, 10**9)
            assert_same(answers[id_], wanted[: len(answers[id_])] if is_cut else wanted)
        counts = core.scheduler.counts
        rejected = counts.num_draft_tokens - counts.num_accepted_tokens
        totals += (counts.num_accepted_tokens, rejected, counts.num_preemptions, counts.num_cached_tokens)
    assert (totals > [5 * num_seeds, 5 * num_seeds, 0, 0]).all()


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_next"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_draft_that_is_the_model_is_always_right_at_any_temperature(name, overlaps, loaded):
    harness, rng = loaded(name)[0], random.Random(0)
    samplings = [Sampling(), Sampling(1.5, seed=1), Sampling(0.8, top_p=0.9, seed=2, frequency_penalty=1)]
    requests = [
        Request(at, Prompt(rng.choices(range(250), k=37)), 40, one) for at, one in enumerate(samplings)
    ]
    expected, core = run(harness.new_core(), requests), harness.new_core(64, 4, 4, 24, overlaps)
    speculate(core, [], self_draft(harness, core.scheduler.limits, core.scheduler.limits.num_blocks), 3)
    for id_, answer in run(core, requests).items():
        assert_same(answer, expected[id_])
    assert core.scheduler.counts.num_accepted_tokens == core.scheduler.counts.num_draft_tokens > 60


@pytest.mark.parametrize("overlaps", [False, True])
def test_forced_tokens_are_proposed_and_accepted(overlaps, loaded):
    harness, with_matcher, eos = loaded("llama")
    wanted = LogitsProcessors(grammar=b'{"regex": "[ab] is followed by a long fixed text, and by [cd]"}')
    request = Request(0, Prompt([1, 2]), 99, GREEDY, frozenset([eos]), logits_processors=wanted)
    expected, core = run(harness.new_core(), [with_matcher(request)]), harness.new_core(overlaps=overlaps)
    speculate(core, [GrammarProposer()])
    assert_same(run(core, [with_matcher(request)])[0], expected[0])
    assert core.scheduler.counts.num_accepted_tokens == core.scheduler.counts.num_draft_tokens > 25


def check_media(harness, cases, core, num_tokens=14):
    parts = [harness.part(case) for case in cases]
    requests = [
        Request(at, part.prompt, num_tokens, GREEDY, logits_processors=LogitsProcessors(part.filters))
        for at, part in enumerate(parts)
    ]
    expected = run(harness.new_core(512), requests)
    core.speculator = Speculator(
        4, FLAT, [Scripted(expected)], None, 10**6, can_roll_back=core.runner.can_roll_back
    )
    for id_, answer in run(core, requests).items():
        assert_same(answer, expected[id_])
    assert 0 < core.scheduler.counts.num_accepted_tokens < core.scheduler.counts.num_draft_tokens


@pytest.mark.parametrize("name", ["mllama", "whisper", "qwen2_vl", "gemma3", "mixtral", "qwen3_5"])
def test_models_with_media_and_experts(name, tiny):
    harness = Harness(tiny(name))
    check_media(harness, (CASES | MIXER_CASES)[name][:2], harness.new_core(512))


@pytest.mark.parametrize("name", ["gemma2", "qwen3_next"])
def test_the_gpu_kernels_check_proposals_in_graphs(name, tiny, kernels):
    harness, replays = Harness(tiny(name)), []
    core = harness.new_core(64, max_num_reqs=2, overlaps=True)
    core.runner.capture_graphs(counting(cuda_recorder() if DEVICE.type == "cuda" else run_again, replays))
    check_media(harness, (CASES | MIXER_CASES)[name][-1:], core, 7)
    assert sum(count > 1 for count in replays[1:]) >= core.scheduler.counts.num_drafts
