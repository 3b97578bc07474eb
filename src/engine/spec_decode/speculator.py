"""Decides which requests get how many proposals, from their measured acceptance and the step's load."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Drafter, Proposal, Proposer
from despina.engine.spec_decode.step_cost import StepCost

_DRAFT = Proposal([], "draft", 0.65)
_PRIOR_TRIALS = 3
# The weight that earlier trials keep. So a draft that was given up is tried again.
_KEPT_PER_PROPOSAL, _KEPT_PER_STEP = 0.9, 0.99
_MIN_GAIN = 1.05  # of a step's tokens a second, to be worth the host's work
_FULL_LOAD = 0.7  # a batch is full once one more row costs this share of an average one


@dataclass(slots=True)
class _Acceptance:
    """How often one kind of proposal has been right for one request, given that all before it were."""

    num_right: float = 0
    num_trials: float = 0
    position: int = 0  # of the last proposal
    token_ids: list[int] | None = None

    def rate(self, prior: float) -> float:
        return (self.num_right + prior * _PRIOR_TRIALS) / (self.num_trials + _PRIOR_TRIALS)

    def learn(self, tokens: list[int]) -> None:
        """Score the last proposal by the `tokens` since. So one that no step checked still counts."""
        kept, num_right, num_trials = _KEPT_PER_STEP, 0, 0
        if self.token_ids and len(tokens) > self.position:
            actual = tokens[self.position : self.position + len(self.token_ids)]
            num_right = sum(takewhile(bool, map(int.__eq__, actual, self.token_ids)))
            kept, num_trials, self.token_ids = _KEPT_PER_PROPOSAL, min(num_right + 1, len(actual)), None
        self.num_right, self.num_trials = (
            self.num_right * kept + num_right,
            self.num_trials * kept + num_trials,
        )


class Speculator:
    def __init__(
        self,
        max_tokens: int,
        cost: StepCost,
        proposers: Iterable[Proposer],
        drafter: Drafter | None,
        vocab_size: int,
        is_recurrent: bool = False,
    ) -> None:
        """A step has no more rows than `cost` lists, and a request gets up to `max_tokens` proposals."""
        self.cost, self.drafter, self._proposers = cost, drafter, list(proposers)
        self._max_tokens, self._vocab_size = max_tokens, vocab_size
        self._is_recurrent = is_recurrent
        self._acceptance: dict[int, dict[str, _Acceptance]] = {}  # by request index and kind

    def free(self, req_indices: list[int]) -> None:
        for req_index in req_indices:
            self._acceptance.pop(req_index, None)
            for proposer in filter(None, (*self._proposers, self.drafter)):
                proposer.free(req_index)

    def is_due(self, in_flight: SchedulerOutput, running: Mapping[int, Sequence]) -> bool:
        """Return whether the step after `in_flight` would likely have proposals, and so must wait for it."""
        return bool(self._plan(in_flight, running, len(in_flight.chunks)))

    def propose(self, scheduled: SchedulerOutput, running: Mapping[int, Sequence]) -> dict[int, list[int]]:
        """Return tokens to check in `scheduled`, by request index. No earlier step may be in flight."""
        plan = self._plan(scheduled, running, sum(end - start for _, start, end in scheduled.chunks))
        chosen = {sequence: proposal.token_ids[:count] for sequence, (proposal, count) in plan.items()}
        if self.drafter and (wanted := {one: count for one, (kind, count) in plan.items() if kind is _DRAFT}):
            for sequence, token_ids in self.drafter.draft(wanted).items():
                self._note(sequence, _DRAFT._replace(token_ids=token_ids))
                chosen[sequence] = self._usable(sequence, token_ids)
        return {sequence.req_index: token_ids for sequence, token_ids in chosen.items() if token_ids}

    def _usable(self, sequence: Sequence, token_ids: list[int]) -> list[int]:
        """Cut `token_ids` at one that cannot be sampled, or that nothing would follow."""
        ends = sequence.request.stop_token_ids
        return list(takewhile(lambda id_: id_ < self._vocab_size and id_ not in ends, token_ids))

    def _note(self, sequence: Sequence, proposal: Proposal) -> _Acceptance:
        acceptance = self._acceptance[sequence.req_index].setdefault(proposal.kind, _Acceptance())
        acceptance.position, acceptance.token_ids = len(sequence.token_ids), proposal.token_ids
        return acceptance

    def _best_offer(self, sequence: Sequence) -> tuple[float, Proposal, int] | None:
        """Return the likeliest proposal for `sequence`, between its acceptance rate and its length."""
        if (limit := min(self._max_tokens, sequence.max_length - len(sequence.token_ids) - 1)) < 1:
            return None
        if (processors := sequence.request.logits_processors) and getattr(
            processors.matcher, "is_slow", False
        ):
            return None  # it gets no bitmasks past a proposal
        for acceptance in (known := self._acceptance.setdefault(sequence.req_index, {})).values():
            acceptance.learn(sequence.token_ids)
        offers = [
            (self._note(sequence, proposal).rate(proposal.prior), proposal, len(usable))
            for proposer in self._proposers
            if (proposal := proposer.propose(sequence, limit))
            and (usable := self._usable(sequence, proposal.token_ids))
        ]
        if self.drafter and self.drafter.can_draft(sequence):
            offers.append((known.get(_DRAFT.kind, _Acceptance()).rate(_DRAFT.prior), _DRAFT, limit))
        return max(offers, key=lambda offer: offer[0], default=None)

    def _plan(
        self, step: SchedulerOutput, running: Mapping[int, Sequence], num_rows: int
    ) -> dict[Sequence, tuple[Proposal, int]]:
        """Choose the proposals, and how many tokens of each, that give the most tokens a second."""
        seconds, count = self.cost.seconds, len(step.chunks)
        if not 0 < num_rows < len(seconds) - 1 or step.admissions or step.rewound:
            return {}
        if count > 1 and (seconds[count + 1] - seconds[count]) * count > _FULL_LOAD * seconds[count]:
            return {}
        sequences = [(running[index], end) for index, _, end in step.chunks if index in running]
        if any(end < len(one.token_ids) for one, end in sequences):  # a prompt keeps the device busy
            return {}
        for proposer in self._proposers:
            proposer.begin_step()
        offers = {one: offer for one, _ in sequences if (offer := self._best_offer(one))}
        # The chance that each proposed token is accepted, the likeliest first.
        chances = [
            (rate ** (depth + 1), depth, sequence)
            for sequence, (rate, _, length) in offers.items()
            for depth in range(length)
        ]
        chances.sort(key=lambda entry: entry[0], reverse=True)
        further = self.cost.per_key * sum(end for _, end in sequences)  # seconds for keys, and for drafting
        best, num_chosen = _MIN_GAIN * count / (seconds[num_rows] + further - self.cost.overlap_saves), 0
        tokens, rows, draft_rows = float(count), float(num_rows), Counter[int]()
        for number, (chance, depth, sequence) in enumerate(chances, 1):
            # A recurrent model computes an accepted token again in the next step.
            tokens, rows = tokens + chance, rows + 1 + chance * self._is_recurrent
            if rows > len(seconds) - 1:
                break
            further += self.cost.per_key * len(sequence.token_ids)
            if self.drafter and offers[sequence][1] is _DRAFT:
                draft_rows[depth] += 1
                steps, own = self.drafter.cost.seconds, draft_rows[depth]
                further += steps[own] - steps[own - 1] + self.drafter.cost.per_key * len(sequence.token_ids)
            if (rate := tokens / (seconds[round(rows)] + further)) > best:
                best, num_chosen = rate, number
        lengths = Counter(sequence for *_, sequence in chances[:num_chosen])
        return {sequence: (offers[sequence][1], length) for sequence, length in lengths.items()}
