"""Kinds that the engine has never heard of, under a real model with graphs and overlapped proposals."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

from despina.engine.kv_cache.kinds.attention import FullAttention, SlidingWindow
from despina.engine.layers import spec
from despina.engine.layers.transformer import SelfAttention
from despina.engine.request import Prompt, Request
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import StepCost
from tests.support.harness import GREEDY, Harness
from tests.support.replays import run_again
from tests.support.speculation import Scripted, assert_same, run


class NumberedArrays(NamedTuple):
    doubled_positions: np.ndarray
    slots: np.ndarray
    key_starts: np.ndarray
    key_ends: np.ndarray
    table_starts: np.ndarray


@dataclass(frozen=True)
class Numbered(FullAttention):
    """Full attention with a further array."""

    arrays_type = NumberedArrays

    def lay_out(self, rows, tables, table_starts):
        return NumberedArrays(2 * rows.positions, *super().lay_out(rows, tables, table_starts))

    def padding(self, num_rows, scratch_slot):
        return NumberedArrays(np.zeros(num_rows, np.int32), *super().padding(num_rows, scratch_slot))

    def move_rows(self, arrays, moved, tables):
        return {"doubled_positions": 2 * moved.positions} | super().move_rows(arrays, moved, tables)


@dataclass(frozen=True)
class Final(FullAttention):
    """Full attention that claims to be unable to roll back."""

    can_roll_back = False


@dataclass(frozen=True)
class Window(FullAttention):
    """Changes the key ranges of a kind that has a shortcut for its own."""

    size: int

    @property
    def reach(self):
        return self.size

    def first_key(self, position):
        return max(0, position + 1 - self.size)

    def key_starts(self, positions):
        return np.maximum(0, positions + 1 - self.size)


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny("llama"))


def use_kind(monkeypatch, kind):
    """Give every layer `kind`."""
    layers_of = spec.DecoderSpec.attention_layers.fget

    def with_kind(self):
        return [layer._replace(spec=layer.spec._replace(kind=kind)) for layer in layers_of(self)]

    monkeypatch.setattr(spec.DecoderSpec, "attention_layers", property(with_kind))


@pytest.mark.parametrize(
    ("kind", "equivalent"),
    [(Numbered(), FullAttention()), (Final(), FullAttention()), (Window(5), SlidingWindow(5))],
    ids=str,
)
def test_a_new_kind_answers_as_its_equivalent(kind, equivalent, harness, monkeypatch):
    requests = [Request(index, Prompt(list(range(5, 12 + 9 * index))), 14, GREEDY) for index in range(3)]
    use_kind(monkeypatch, equivalent)
    expected = run(harness.new_core(), requests)
    use_kind(monkeypatch, kind)
    forward = SelfAttention.forward
    checks = []

    def checked_forward(self, x, cos_sin, inputs, cache):
        if isinstance(kind, Numbered):
            checks.append(inputs.group_arrays[cache.group].doubled_positions.equal(2 * inputs.positions))
        return forward(self, x, cos_sin, inputs, cache)

    monkeypatch.setattr(SelfAttention, "forward", checked_forward)
    for speculates in (False, True):
        core = harness.new_core(block_size=4, max_num_reqs=4, token_budget=16, overlaps=True)
        core.runner.capture_graphs(run_again)
        if speculates:
            proposers = [Scripted(expected, random.Random(0))]
            cost = StepCost({1: 1, 16: 1}, 16)
            core.speculator = Speculator(3, cost, proposers, None, 250, can_roll_back=kind.can_roll_back)
        answers = run(core, requests)
        for request in requests:
            assert_same(answers[request.id], expected[request.id])
        assert bool(core.stats().num_accepted_tokens) == speculates
    assert set(checks) == ({True} if isinstance(kind, Numbered) else set())


def test_a_model_with_no_cache_generates_and_reports(tiny):
    harness = Harness(tiny("llama"))
    decoder = harness.model.decoder
    decoder.spec = replace(decoder.spec, num_layers=0)
    del decoder.layers[:]
    decoder.can_drop_rows = False  # the last layer does that
    core = harness.new_core()
    assert core.scheduler.pool.num_blocks == 0

    answers = run(core, [Request(0, Prompt([5, 6, 7]), 4), Request(1, Prompt([7]), 4)])

    token_ids = [[token.token_id for token in answer] for answer in answers.values()]
    assert len(token_ids[0]) == 4
    assert token_ids[0] == token_ids[1]  # with no layer, only the last token counts
    assert core.stats().kv_usage == 0
