"""Decides which requests get how many proposals, from their measured acceptance and the step's load."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch

from despina.engine.runner.samples import Samples
from despina.engine.runner.step import HiddenStates
from despina.engine.runner.tentative_proposals import ProposalsAhead
from despina.engine.scheduler.output import DRAFTED, NO_PROPOSAL, Premise, SchedulerOutput
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Drafter, Proposal, Proposer
from despina.engine.spec_decode.step_cost import StepCost

_DRAFT = Proposal([], "draft", 0.65)
_PRIOR_TRIALS = 3
# The weight that earlier trials keep. So a draft that was given up is tried again.
_KEPT_PER_PROPOSAL = 0.9
_KEPT_PER_STEP = 0.99
_MIN_GAIN = 1.05  # of a step's tokens a second, to be worth the host's work
_FULL_LOAD = 0.7  # a batch is full once one more row costs this share of an average one


def _num_alike(first: list[int], second: list[int]) -> int:
    """Return the length of the two lists' common beginning."""
    return sum(takewhile(bool, map(int.__eq__, first, second)))


class _Offer(NamedTuple):
    """Tokens that a request could have checked."""

    token_ids: list[int]  # each is DRAFTED if the drafter has yet to be asked
    first_chance: float  # that the first token is accepted
    rate: float  # the chance of each further one, if those before it are
    num_draft_rows: int = 0  # that each token takes in the drafter; 0 for tokens that were looked up
    premise: Premise | None = None  # what the step in flight must give, or the tokens are withdrawn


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
        kept = _KEPT_PER_STEP
        num_right = 0
        num_trials = 0
        if self.token_ids and len(tokens) > self.position:
            actual = tokens[self.position : self.position + len(self.token_ids)]
            num_right = _num_alike(actual, self.token_ids)
            kept = _KEPT_PER_PROPOSAL
            num_trials = min(num_right + 1, len(actual))
            self.token_ids = None
        self.num_right, self.num_trials = (
            self.num_right * kept + num_right,
            self.num_trials * kept + num_trials,
        )


def _split(plan: Mapping[Sequence, _Offer]) -> tuple[dict[int, list[int]], dict[Sequence, int]]:
    """Return the tokens that were looked up, by request index, and how many to ask the drafter for."""
    looked_up = {}
    wanted = {}
    for sequence, offer in plan.items():
        if offer.token_ids[0] == DRAFTED:
            wanted[sequence] = len(offer.token_ids)
        else:
            looked_up[sequence.req_index] = offer.token_ids
    return looked_up, wanted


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
        self.cost = cost
        self.drafter = drafter
        self._proposers = list(proposers)
        self._max_tokens = max_tokens
        self._vocab_size = vocab_size
        self._is_recurrent = is_recurrent
        self._acceptance: dict[int, dict[str, _Acceptance]] = {}  # by request index and kind

    @property
    def needs_hidden_states(self) -> bool:
        return self.drafter is not None and self.drafter.needs_hidden_states

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:
        if self.drafter:
            self.drafter.observe(running, states)

    def free(self, req_indices: list[int]) -> None:
        for req_index in req_indices:
            self._acceptance.pop(req_index, None)
            for proposer in filter(None, (*self._proposers, self.drafter)):
                proposer.free(req_index)

    def propose(self, scheduled: SchedulerOutput, running: Mapping[int, Sequence]) -> dict[int, list[int]]:
        """Return tokens to check in `scheduled`, by request index. No earlier step may be in flight."""
        proposals, wanted = _split(self._plan(scheduled, running))
        if self.drafter and wanted:
            for sequence, token_ids in self.drafter.draft(wanted).items():
                self._note(sequence, _DRAFT._replace(token_ids=token_ids))
                if usable := self._usable(sequence, token_ids):
                    proposals[sequence.req_index] = usable
        return proposals

    def propose_ahead(
        self, scheduled: SchedulerOutput, running: Mapping[int, Sequence], in_flight: Samples
    ) -> ProposalsAhead:
        """Return tokens to check in `scheduled`, which follow whatever the step `in_flight` gives."""
        plan = self._plan(scheduled, running, in_flight.proposals)
        proposals, wanted = _split(plan)
        premises = {sequence.req_index: offer.premise for sequence, offer in plan.items() if offer.premise}
        drafts = self.drafter.draft_ahead(wanted, in_flight) if self.drafter and wanted else None
        if drafts is None:
            return ProposalsAhead(proposals, premises, None)
        for sequence, count in drafts.counts.items():
            proposals[sequence.req_index] = [DRAFTED] * count
        token_ids = torch.where(drafts.token_ids < self._vocab_size, drafts.token_ids, NO_PROPOSAL)
        return ProposalsAhead(proposals, premises, token_ids)

    def note_drafts(
        self, scheduled: SchedulerOutput, proposals: Mapping[int, list[int]], running: Mapping[int, Sequence]
    ) -> None:
        """Take note of the tokens that were DRAFTED in `scheduled`, now that `proposals` has them."""
        for req_index, token_ids in scheduled.proposals.items():
            if token_ids[0] == DRAFTED and req_index in running:
                sequence = running[req_index]
                if last := self._acceptance[req_index].get(_DRAFT.kind):
                    last.learn(sequence.token_ids)  # the drafts before these have only now been checked
                # Rows that got no draft have cost as much as rejected ones.
                drafted = proposals.get(req_index, [NO_PROPOSAL])
                self._note(sequence, _DRAFT._replace(token_ids=drafted))

    def _usable(self, sequence: Sequence, token_ids: list[int]) -> list[int]:
        """Cut `token_ids` at one that cannot be sampled, or that nothing would follow."""
        ends = sequence.request.stop_token_ids
        return list(takewhile(lambda id_: id_ < self._vocab_size and id_ not in ends, token_ids))

    def _note(self, sequence: Sequence, proposal: Proposal) -> _Acceptance:
        acceptance = self._acceptance[sequence.req_index].setdefault(proposal.kind, _Acceptance())
        acceptance.position = len(sequence.token_ids)
        acceptance.token_ids = proposal.token_ids
        return acceptance

    def _best_offer(self, sequence: Sequence, unsettled: list[int] | None) -> _Offer | None:
        """Return the offer whose first token is most likely to be accepted.

        If a step in flight samples `sequence`, `unsettled` has the proposals that it checks, if any.
        """
        max_in_flight = 0 if unsettled is None else len(unsettled) + 1
        limit = min(self._max_tokens, sequence.max_length - len(sequence.token_ids) - max_in_flight - 1)
        if limit < 1:
            return None
        processors = sequence.request.logits_processors
        if processors and processors.matcher and processors.matcher.is_slow:
            return None  # it gets no bitmasks past a proposal
        known = self._acceptance.setdefault(sequence.req_index, {})
        for acceptance in known.values():
            acceptance.learn(sequence.token_ids)
        offers = []
        for proposer in self._proposers:
            proposal = proposer.propose(sequence, max_in_flight + limit)
            if proposal is None:
                continue
            # Its first tokens predict the step in flight. The rest are likely right only if those are.
            num_predicted = 0 if unsettled is None else _num_alike(proposal.token_ids, unsettled) + 1
            token_ids = self._usable(sequence, proposal.token_ids)[num_predicted : num_predicted + limit]
            if token_ids:
                rate = self._note(sequence, proposal).rate(proposal.prior)
                premise = None
                if num_predicted and proposer.needs_premise:
                    premise = Premise(len(sequence.token_ids), proposal.token_ids[:num_predicted])
                offers.append(_Offer(token_ids, rate ** (num_predicted + 1), rate, premise=premise))
        if self.drafter and self.drafter.can_draft(sequence, is_ahead=unsettled is not None):
            rate = known.get(_DRAFT.kind, _Acceptance()).rate(_DRAFT.prior)
            offers.append(_Offer([DRAFTED] * limit, rate, rate, num_draft_rows=max(1, max_in_flight)))
        return max(offers, key=lambda offer: offer.first_chance, default=None)

    def _plan(
        self,
        step: SchedulerOutput,
        running: Mapping[int, Sequence],
        in_flight: Mapping[int, list[int]] | None = None,
    ) -> dict[Sequence, _Offer]:
        """Choose the proposals for `step`. `in_flight` has those of the step before, unless it has ended."""
        seconds = self.cost.seconds
        count = len(step.chunks)
        num_rows = step.num_rows(self._is_recurrent)
        if not 0 < num_rows < len(seconds) - 1 or step.admissions or step.rewound:
            return {}
        if count > 1 and (seconds[count + 1] - seconds[count]) * count > _FULL_LOAD * seconds[count]:
            return {}
        ends = {running[req_index]: end for req_index, _, end in step.chunks if req_index in running}
        if any(end < len(sequence.token_ids) for sequence, end in ends.items()):
            return {}  # a prompt keeps the device busy
        for proposer in self._proposers:
            proposer.begin_step()
        offers = {}
        for sequence, end in ends.items():
            if in_flight is None:
                offer = self._best_offer(sequence, None)
            elif end > len(sequence.token_ids):
                offer = self._best_offer(sequence, in_flight.get(sequence.req_index, []))
            else:  # it has sat the step in flight out
                continue
            if offer:
                offers[sequence] = offer
        lengths = self._best_lengths(offers, list(ends.values()), num_rows, overlaps=in_flight is not None)
        return {
            sequence: offers[sequence]._replace(token_ids=offers[sequence].token_ids[:length])
            for sequence, length in lengths.items()
        }

    def _best_lengths(
        self, offers: Mapping[Sequence, _Offer], ends: list[int], num_rows: int, overlaps: bool
    ) -> Counter[Sequence]:
        """Return how many tokens of each offer give the most tokens a second. `ends` are the chunks'."""
        chances = [
            (offer.first_chance * offer.rate**depth, depth, sequence)
            for sequence, offer in offers.items()
            for depth in range(len(offer.token_ids))
        ]
        if not chances:
            return Counter()
        chances.sort(key=lambda entry: entry[0], reverse=True)
        seconds = self.cost.seconds
        further = self.cost.per_key * sum(ends)  # seconds for keys, and for drafting
        best = _MIN_GAIN * len(ends) / (seconds[num_rows] + further - self.cost.overlap_saves)
        if overlaps:
            further -= self.cost.overlap_saves
        num_chosen = 0
        tokens = float(len(ends))
        rows = float(num_rows)
        draft_rows = Counter[int]()  # by depth
        for number, (chance, depth, sequence) in enumerate(chances, 1):
            tokens += chance
            rows += 1
            if self._is_recurrent:  # the next step computes the token again, unless it knows of a rejection
                rows += 1 if overlaps else chance
            if rows > len(seconds) - 1:
                break
            further += self.cost.per_key * len(sequence.token_ids)
            num_draft_rows = offers[sequence].num_draft_rows
            if self.drafter and num_draft_rows:
                cost = self.drafter.cost
                before = draft_rows[depth]
                draft_rows[depth] = min(before + num_draft_rows, len(cost.seconds) - 1)
                further += cost.seconds[draft_rows[depth]] - cost.seconds[before]
                further += cost.per_key * len(sequence.token_ids) * num_draft_rows
            rate = tokens / (seconds[round(rows)] + further)
            if rate > best:
                best = rate
                num_chosen = number
        return Counter(sequence for *_, sequence in chances[:num_chosen])
