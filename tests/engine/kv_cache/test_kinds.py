"""Each kind's key ranges, and that a new kind, or none at all, runs with no change outside kv_cache/."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from despina.engine.kv_cache.kinds.attention import (
    CausalAttention,
    ChunkedAttention,
    FullAttention,
    SlidingWindow,
)
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec
from despina.engine.ops.reference import REFERENCE_OPS, store
from despina.engine.request import Prompt, Request
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.step_arrays import step_inputs
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput
from despina.engine.scheduler.scheduler import Scheduler
from tests.support.simulation import simulate

CPU = torch.device("cpu")
BLOCK_SIZE = 2
HEAD_SIZE = 8


@dataclass(frozen=True)
class TwoChunks(CausalAttention):
    """A token sees its own chunk of `size` keys, and the chunk before."""

    size: int

    @property
    def reach(self):
        return 2 * self.size

    def first_key(self, position):
        return max(0, position - position % self.size - self.size)

    def key_starts(self, positions):
        return np.maximum(0, positions - positions % self.size - self.size)


@dataclass(frozen=True)
class Latent(FullAttention):
    """Keeps one tensor, which serves as the keys and as the values."""

    num_tensors = 1


@pytest.mark.parametrize(
    ("kind", "first_keys"),
    [
        (FullAttention(), [0, 0, 0, 0, 0, 0, 0, 0]),
        (SlidingWindow(1), [0, 1, 2, 3, 4, 5, 6, 7]),
        (SlidingWindow(3), [0, 0, 0, 1, 2, 3, 4, 5]),
        (ChunkedAttention(3), [0, 0, 0, 3, 3, 3, 6, 6]),
        (TwoChunks(2), [0, 0, 0, 0, 2, 2, 4, 4]),
    ],
    ids=str,
)
def test_the_scheduler_and_the_kernels_get_the_same_key_ranges(kind, first_keys):
    starts, ends = kind.key_ranges(np.arange(8))
    assert starts.tolist() == [kind.first_key(position) for position in range(8)] == first_keys
    assert ends.tolist() == list(range(1, 9))
    assert kind.reach == ((ends - starts).max() if any(first_keys) else None)


class Rig:
    """The real scheduler, pool and layout, around layers that each give the mean of the tokens that they see.

    Each step is padded, as for a graph.
    """

    def __init__(self, kinds, num_blocks, **switches):
        layers = [AttentionLayer(AttentionSpec(1, 1, HEAD_SIZE, kind)) for kind in kinds]
        self.layout = KVLayout(layers, BLOCK_SIZE, torch.float32)
        self.pool = KVPool(self.layout, num_blocks, CPU)
        self.pool.cells.fill_(float("nan"))
        self.table = RequestTable(2, 99, self.pool)
        limits = SchedulerLimits(num_blocks, BLOCK_SIZE, 2, 5, kv_groups=self.layout.groups, **switches)
        self.scheduler = Scheduler(limits)

    def run(self, token_ids, max_tokens):
        """Run a request whose every output token is 7. Return each computed position's means, by layer."""
        self.scheduler.add(Request(0, Prompt(token_ids), max_tokens))
        means = {}
        while self.scheduler.has_work:
            scheduled = self.scheduler.schedule()
            self.table.apply(scheduled)
            if not scheduled.chunks:
                continue
            layout = StepLayout(scheduled.chunks, self.table, self.layout.groups)
            means |= self.forward(layout)
            requests = layout.sampled_requests
            positions = self.table.append_placeholders(requests)
            self.table.fill_placeholders(requests, positions, np.full(len(requests), 7))
            self.scheduler.update(scheduled, ModelRunnerOutput(dict.fromkeys(requests.tolist(), 7)))
        return means

    def forward(self, layout):
        num_rows = len(layout.arrays.token_ids)
        arrays = layout.arrays.padded(num_rows + 1, self.pool)
        arrays.query_starts[2:] = num_rows  # so the sequences of the padding have no queries
        inputs = step_inputs(arrays.send(Transfer(CPU)), self.pool, layout.bounds, {})
        tokens = inputs.token_ids.float()[:, None, None].repeat(1, 1, HEAD_SIZE)
        for number, (pages, group, _) in enumerate(self.pool.layers):
            store(tokens + 100 * number, tokens + 100 * number, inputs.groups[group].slots, pages)
        means = {position: [] for position in inputs.positions[:num_rows].tolist()}
        for number, (pages, group, _) in enumerate(self.pool.layers):
            batch = inputs.groups[group].batch
            attended = REFERENCE_OPS.attend(torch.zeros_like(tokens), pages, batch, 1.0, None)
            for row, position in enumerate(means):
                means[position].append(attended[row, 0, 0].item() - 100 * number)
        return means


def test_a_new_rule_for_key_ranges_runs_through_the_scheduler_the_pool_and_the_layout():
    rig = Rig([FullAttention(), TwoChunks(3)], num_blocks=40)  # 46 would keep every key of the second request
    prompt = list(range(10, 50))
    for token_ids, first_computed in ((prompt, 0), ([*prompt, 7, 7, 7, 1], 42)):
        means = rig.run(token_ids, max_tokens=3)
        tokens = [*token_ids, 7, 7]
        assert list(means) == list(range(first_computed, len(tokens)))
        for position, found in means.items():
            first = max(0, (position // 3 - 1) * 3)
            expected = [np.mean(tokens[: position + 1]), np.mean(tokens[first : position + 1])]
            assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_new_kind_leaks_no_block_and_reads_no_stale_one(overlaps):
    totals = Counter()
    for seed in range(40):
        counts = simulate(seed, overlaps, False, has_windows=True, proposes=seed % 2, kind=TwoChunks(2))
        totals.update(counts)
    assert totals["num_preemptions"] and totals["num_cached_tokens"] and totals["num_accepted_tokens"]


def test_a_kind_with_one_tensor_takes_half_the_room():
    rig = Rig([FullAttention(), Latent()], num_blocks=9)
    assert [group.block_tokens for group in rig.layout.groups] == [BLOCK_SIZE, 2 * BLOCK_SIZE]
    assert rig.layout.bytes_per_token(in_window=False) == 3 * HEAD_SIZE * 4
    means = rig.run(list(range(11)), max_tokens=1)
    assert means == {position: pytest.approx([position / 2] * 2, abs=1e-3) for position in range(11)}


def test_a_model_with_no_cache_is_scheduled_and_laid_out():
    rig = Rig([], num_blocks=0, chunked_prefill=False)
    assert rig.layout.groups == ()
    assert rig.scheduler.limits.max_tokens() > 10**6
    for _ in range(2):  # the second finds nothing to reuse
        assert list(rig.run(list(range(20)), max_tokens=3)) == list(range(22))
    assert rig.scheduler.counts.num_cached_tokens == 0


def test_on_a_cpu_the_first_blocks_lie_together_at_the_start_of_the_pool():
    """So a few requests touch few huge pages, however many layers there are."""
    rig = Rig([FullAttention()] * 3, num_blocks=50, prefix_caching=False)
    rig.run(list(range(2 * BLOCK_SIZE)), max_tokens=1)
    is_written = ~rig.pool.cells.isnan().all(dim=1)
    num_planes = rig.layout.num_planes
    assert is_written[: 2 * num_planes].all()
    assert not is_written[2 * num_planes : -num_planes].any()  # the padding writes to the last block
