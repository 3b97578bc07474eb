"""The proposers that look tokens up, and the choice of how many to check."""

import random

import pytest

from despina.engine.request import LogitsProcessors, Prompt, Request
from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.learned_cost import LearnedCost
from despina.engine.spec_decode.lookup import NgramProposer, PredictionProposer
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import StepCost
from despina.engine.structured_output.grammar import Matcher

CPU = StepCost({1: 1, 4: 1.05, 8: 1.2, 32: 3.6}, 64)


def sequence(prompt, req_index=0, max_tokens=999, **options):
    made = Sequence(Request(req_index, Prompt(list(prompt)), max_tokens, **options), 16)
    made.req_index = req_index
    return made


def proposed(speculator, sequences):
    chunks = [(one.req_index, len(one.token_ids) - 1, len(one.token_ids)) for one in sequences]
    return speculator.propose(SchedulerOutput(chunks=chunks), {one.req_index: one for one in sequences})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcXYZ.bcQRS.abc", "XYZ."),  # the longest match wins
        ("abXYZW.abQRST-ab", "QRST"),  # then the latest
        ("xyzababa", "baba"),  # a pattern goes on
        ("abcdefb", None),  # under `prompt_lookup_min`
        ("a", None),
    ],
)
def test_ngrams(text, expected):
    proposal = NgramProposer(2, 3).propose(sequence(text.encode()), 4)
    assert (proposal and bytes(proposal.token_ids).decode()) == expected


def test_a_copy_goes_on_where_it_is():
    proposer, own = NgramProposer(2, 2), sequence(b"xyab123 ab456 xy")
    assert bytes(proposer.propose(own, 1).token_ids) == b"a"
    own.token_ids += b"ab"
    assert bytes(proposer.propose(own, 3).token_ids) == b"123"


def test_a_long_prompt_is_read_once_and_serves_at_once():
    class Counting(list):
        num_read = 0

        def __getitem__(self, at):
            Counting.num_read += len(found := super().__getitem__(at))
            return found

    proposer, own = NgramProposer(2, 5), sequence([])
    own.token_ids = Counting([*range(2_000_000, 2_050_000), 2_049_000, 2_049_001])
    for most_read in (50_050, 50):
        Counting.num_read = 0
        assert proposer.propose(own, 2).token_ids == [2_049_002, 2_049_003]
        assert Counting.num_read < most_read


class TimedSteps:
    """Plans steps with a `LearnedCost`, on a clock that runs as if each further row had a `row_cost`."""

    def __init__(self):
        self.now = 0
        self.cost = LearnedCost(16, clock=lambda: self.now)
        self.speculator = Speculator(4, self.cost, [NgramProposer(1, 1)], None, 10**6)
        self.own = sequence(range(1000), max_tokens=10**6)
        self.rng = random.Random(0)

    def count_proposed(self, num_steps, row_cost):
        """Half of the steps have an offer, and half of the offers are right."""
        num_proposed = 0
        tokens = self.own.token_ids
        for _ in range(num_steps):
            scheduled = SchedulerOutput(chunks=[(0, len(tokens) - 1, len(tokens))])
            num_further = len(self.speculator.propose(scheduled, {0: self.own}).get(0, ()))
            scheduled.chunks[0] = (0, len(tokens) - 1, len(tokens) + num_further)
            self.now += 0.3 * (1 + row_cost * num_further)
            num_proposed += num_further
            is_copied = tokens[-1] < 999 and self.rng.random() < 0.5
            unseen = 1000 + len(tokens)
            other = self.rng.choice([unseen, self.rng.randrange(990)])
            tokens.append(tokens[-1] + 1 if is_copied else other)
        return num_proposed


def test_the_default_learns_what_rows_cost_and_tries_again():
    steps = TimedSteps()
    assert steps.count_proposed(200, row_cost=0.05) > 150
    assert steps.cost.row_share(1) == pytest.approx(0.05, abs=0.01)
    steps.count_proposed(50, row_cost=0.9)
    assert steps.count_proposed(200, row_cost=0.9) < 10
    steps.count_proposed(600, row_cost=0.05)
    assert steps.count_proposed(200, row_cost=0.05) > 150


@pytest.mark.parametrize("count", [12, 16, 32])
def test_the_default_looks_nothing_up_for_a_full_batch(count):
    speculator = Speculator(4, LearnedCost(16), [None], None, 1000)
    assert not proposed(speculator, [sequence([*range(20), *range(5)], at) for at in range(count)])


def test_lengths_follow_the_cost_of_keys_and_of_lost_overlap():
    def length(context, **costs):
        speculator = Speculator(5, StepCost({1: 1, 8: 1.2}, 64, **costs), [NgramProposer(2, 2)], None, 10**6)
        return len(proposed(speculator, [sequence([*range(context), 1, 2])]).get(0, ()))

    assert length(10, per_key=1e-4) == length(8000) > length(8000, per_key=1e-4) == 0
    assert length(10, overlap_saves=0.4) == 0


def test_a_grammar_too_slow_to_look_ahead_gets_no_proposals():
    matcher = Matcher(None, 0, b"")
    own = sequence([*range(20), *range(5)], logits_processors=LogitsProcessors(matcher=matcher))
    for matcher.is_slow in (False, True, False):
        assert bool(proposed(Speculator(5, CPU, [NgramProposer(5, 5)], None, 1000), [own])) != matcher.is_slow


def test_a_prediction_is_found_again_after_an_edit():
    proposer, own = PredictionProposer(), sequence(b"Fix:", prediction=tuple(b"a cat and a dog"))
    for written, expected in [(b"a", b" cat"), (b" hen_", None), (b" and", b" a d")]:
        own.token_ids += written
        proposal = proposer.propose(own, 4)
        assert (proposal and bytes(proposal.token_ids)) == expected


def test_lengths_follow_the_load():
    lengths = []
    for count in (1, 4, 32):
        speculator = Speculator(5, CPU, [NgramProposer(5, 5)], None, 1000)
        batch = [sequence([*range(20), *range(5)], at) for at in range(count)]
        lengths.append(sum(map(len, proposed(speculator, batch).values())) / count)
    assert lengths[0] == 5 > lengths[1] > lengths[2] == 0


def test_lengths_follow_the_acceptance_down_and_up_again():
    speculator, own = Speculator(5, CPU, [NgramProposer(1, 1)], None, 10**6), sequence(range(1000))
    lengths = []
    for token_id in [*range(0, 600, 20), *range(700, 720)]:  # jumps, and then a copy
        own.token_ids.append(token_id)
        lengths.append(len(proposed(speculator, [own]).get(0, ())))
    assert lengths[0] > 0 and lengths[25:30] == [0] * 5 and lengths[-1] == 5


@pytest.mark.parametrize(
    ("options", "vocab_size", "expected"),
    [({"max_tokens": 3}, 99, [5, 6]), ({"stop_token_ids": frozenset([8])}, 99, [5, 6, 7]), ({}, 6, [5])],
)
def test_nothing_is_proposed_past_the_end(options, vocab_size, expected):
    speculator = Speculator(5, CPU, [NgramProposer(5, 5)], None, vocab_size)
    assert proposed(speculator, [sequence([*range(20), *range(5)], **options)]) == {0: expected}


def test_noisy_timings_give_a_cost_that_rises():
    seconds = StepCost({1: 3, 4: 1, 8: 1.5, 32: 1.2}, 64).seconds
    assert seconds[1] < 1.01 and all(map(float.__lt__, seconds, seconds[1:]))
