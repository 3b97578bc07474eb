"""Drives an engine core that speculates, with step costs that a test decides."""

from collections import defaultdict

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.spec_decode.draft_model import DraftModel
from despina.engine.spec_decode.proposer import Proposal, Proposer
from despina.engine.spec_decode.step_cost import StepCost
from despina.engine.startup.engine_core import load_engine_core
from tests.support.harness import SMALL

FLAT = StepCost({1: 1, 64: 1}, 64)  # further rows cost next to nothing
FREE = StepCost({1: 1e-6}, 64)


class Scripted(Proposer):
    """Proposes the expected tokens, with some of them changed. Nothing is learnt from its mistakes."""

    def __init__(self, expected, rng=None):
        """Without an `rng`, every fourth token of an answer is the wrong one."""
        self._expected, self._rng = expected, rng

    def propose(self, sequence, limit):
        rng, start = self._rng, len(sequence.output_ids)
        right = [getattr(token, "token_id", 7) for token in self._expected[sequence.request_id][start:]]
        ids = [*right, *[9] * limit][:limit]
        if not rng:
            return Proposal([id_ ^ (at % 4 == 3) for at, id_ in enumerate(ids, start)], str(start), 0.9)
        share, ids = rng.choice([0, 0, 0.3, 0.3, 1]), ids[: rng.randint(1, limit)]
        return Proposal(
            [rng.randrange(250) if rng.random() < share else one for one in ids], str(rng.random()), 0.9
        )


def load_core(folder, config, adapters=None, **settings):
    """Load as the engine process does. What a step costs is then set, so that no test depends on timing."""
    settings = parse_settings({"model": str(folder), **SMALL, "speculative_config": config, **settings})
    core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "auto", adapters)
    if core.speculator:
        core.speculator.cost = FLAT
        if core.speculator.drafter:
            core.speculator.drafter.cost = FREE
    return core


def run(core, requests, arrivals=(), cancellations=None):
    """Return each request's NewTokens, or its failure. `cancellations` give a number of tokens by request."""
    answers, waiting = defaultdict(list), list(zip(arrivals or [0] * len(requests), requests, strict=True))
    for step in range(10_000):
        while waiting and waiting[0][0] <= step:
            core.scheduler.add(waiting.pop(0)[1])
        if not (waiting or core.scheduler.has_work):
            break
        output = core.step()
        for token in output.tokens:
            answers[token.request_id].append(token)
            if len(answers[token.request_id]) >= (cancellations or {}).get(token.request_id, 10**9):
                core.scheduler.remove(token.request_id)
        for request_id, error in output.failures.items():
            answers[request_id].append(str(error))
    drafter = core.speculator and core.speculator.drafter
    for pool in (core.scheduler.pool, *([drafter.kv.pool] if isinstance(drafter, DraftModel) else [])):
        assert pool.num_free == pool.num_blocks
    assert not core.scheduler.has_work
    return answers


def assert_same(answer, expected):
    assert len(answer) == len(expected)
    for ours, theirs in zip(answer, expected, strict=True):
        if isinstance(theirs, str):
            assert ours == theirs
            continue
        assert (ours.token_id, ours.finish_reason) == (theirs.token_id, theirs.finish_reason)
        for own, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert abs(own.logprob - other.logprob) < 2e-3
            # Only tokens that tie may change places.
            listed = {one.token_id: one.logprob for one in theirs.logprobs}
            assert abs(listed.get(own.token_id, theirs.logprobs[-1].logprob) - own.logprob) < 2e-3
