"""Steps with proposals on the emulated GPU: they are graphs, they overlap, and they change no token."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from despina.engine.kv_cache.kinds.attention import ChunkedAttention, FullAttention, SlidingWindow
from despina.engine.ops import selection
from despina.engine.ops.cuda.attention_plan import SplitKVPlanner, WorkItems
from despina.engine.ops.interface import KeyRanges
from despina.engine.request import LogitsProcessors, Prompt, Request, Sampling, TokenFilter
from despina.engine.runner import graphs
from despina.engine.spec_decode import step_cost
from tests.support.mtp import add_noise, with_mtp
from tests.support.shapes import real_shapes
from tests.support.speculation import assert_same, load_core, run

FEW_TOKENS = LogitsProcessors((TokenFilter(tuple(range(20, 25)), keep=True),) * 2)  # so that n-grams recur
REQUESTS = [
    Request(0, Prompt([5, 6, 7]), 20, Sampling(num_logprobs=1), logits_processors=FEW_TOKENS),
    Request(1, Prompt([8]), 20, Sampling(0.5, seed=1, presence_penalty=0.3), logits_processors=FEW_TOKENS),
]


@pytest.fixture(autouse=True)
def short_load(monkeypatch):
    monkeypatch.setattr(selection, "compare_with_reference", lambda *_: None)
    monkeypatch.setattr(graphs, "MIXED_SIZES", (16,))
    monkeypatch.setattr(step_cost, "_REPEATS", 1)
    monkeypatch.setitem(step_cost._MEASURED_ROWS, "cuda", (1, 4, 20))  # the last fills more than a block


@pytest.mark.parametrize(
    ("method", "name", "dtype"),
    [
        ("ngram", "qwen2", "float32"),
        ("draft_model", "llama", "float32"),
        ("mtp", "glm4_moe", "float32"),
        ("mtp", "qwen3_next", "bfloat16"),
    ],
)
def test_steps_with_proposals_overlap_in_graphs(method, name, dtype, gpu, tiny, tmp_path):
    """Qwen2 has a sliding window, and Qwen3-Next is recurrent.

    The pool starts as NaN, so no key may be read before it is written.
    """
    folder = with_mtp(tiny(name), tmp_path, copies_tokens=True) if method == "mtp" else tiny(name)
    if name == "qwen3_next":
        add_noise(folder, "mtp.fc.weight", 0.5)  # so that some drafts are wrong
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "draft_model":
        config["model"] = str(tiny("qwen3"))
    core = load_core(
        folder, config, dtype=dtype, max_num_seqs=2, max_model_len=64, num_gpu_blocks_override=32
    )
    assert core.overlaps and core.runner.graphs
    core.runner.pool.cells.fill_(float("nan"))
    steps, launch = [], core.runner.launch
    core.runner.launch = lambda step: steps.append(step.scheduled) or launch(step)
    num_waits, num_replays = gpu.stream.num_waits, gpu.stream.num_replays

    answers = run(core, REQUESTS)

    assert gpu.stream.num_waits == num_waits
    assert gpu.stream.num_replays - num_replays >= sum(bool(step.chunks) for step in steps)
    assert sum(bool(step.proposals and step.unsettled) for step in steps) >= 3
    counts = core.scheduler.counts
    assert 3 < counts.num_accepted_tokens < counts.num_draft_tokens
    core.speculator = None
    for id_, expected in run(core, [replace(request, cache_salt=b"own") for request in REQUESTS]).items():
        if dtype == "float32":
            assert_same(answers[id_], expected)
        else:  # steps of other shapes round the logprobs in other ways
            assert [token.token_id for token in answers[id_]] == [token.token_id for token in expected]


@pytest.mark.parametrize("kind", [FullAttention(), SlidingWindow(700), ChunkedAttention(1024)], ids=str)
@pytest.mark.parametrize("shift", [0, 2, 5])
def test_a_plan_for_every_outcome_is_narrowed_to_the_true_one(kind, shift, gpu):
    """The chunks may move on by up to five positions. The second then crosses the end of a chunk of keys."""
    positions = np.array([3000, *range(1019, 1023), *range(2000, 2040)])
    lowest_starts, _ = kind.key_ranges(positions)
    _, highest_ends = kind.key_ranges(positions + 5)
    starts, ends = kind.key_ranges(positions + shift)
    ranges = KeyRanges(np.array([0, 1, 5, 45]), lowest_starts, highest_ends, np.zeros(3, int))
    planner = SplitKVPlanner(real_shapes(128, torch.bfloat16, torch.device("cuda", 0)))
    plan = planner.plan(ranges, torch.from_numpy)

    planner.narrow(plan, torch.from_numpy(starts).int(), torch.from_numpy(ends).int())

    num_keys = np.zeros_like(positions)
    for row in plan.work[1 : 1 + sum(plan.launch.num_items)].tolist():
        item = WorkItems(*row)
        own = slice(item.first_token, item.first_token + item.num_tokens)
        assert item.key_start <= item.key_end <= max(item.key_start, ends[own].max())
        assert starts[own].max() <= item.unmasked_start and item.unmasked_end <= ends[own].min()
        num_keys[own] += (ends[own].clip(max=item.key_end) - starts[own].clip(min=item.key_start)).clip(min=0)
    assert num_keys.tolist() == (ends - starts).tolist()
