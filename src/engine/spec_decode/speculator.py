"""Decides which requests get which proposals, from their measured acceptance and the step's load."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

import torch

from despina.engine.runner.samples import Samples
from despina.engine.runner.step import HiddenStates
from despina.engine.runner.tentative_proposals import ProposalsAhead
from despina.engine.scheduler.output import DRAFTED, NO_PROPOSAL, Premise, SchedulerOutput
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.acceptance import Acceptance, common_prefix_length
from despina.engine.spec_decode.offers import Offer, PlainStep, best_lengths
from despina.engine.spec_decode.proposer import Drafter, Proposer
from despina.engine.spec_decode.step_cost import StepCost

# The kind of proposal that the drafter makes, and the acceptance rate to assume for it at first.
_DRAFT_KIND = "draft"
_DRAFT_PRIOR = 0.65
_FULL_LOAD = 0.7  # a batch is full once one more row costs this share of an average one
_FIRST_CHANCE = attrgetter("first_chance")


class _Plan(NamedTuple):
    """The proposals that were chosen for a step."""

    looked_up: dict[int, list[int]]  # by request index
    premises: dict[int, Premise]  # of those that need one
    wanted: dict[Sequence, int]  # how many tokens to ask the drafter for


class Speculator:
    """Plans each step's proposals. It fulfils the engine core's protocol of the same name."""

    def __init__(
        self,
        max_tokens: int,
        cost: StepCost,
        proposers: Iterable[Proposer],
        drafter: Drafter | None,
        vocab_size: int,
        *,
        can_roll_back: bool = True,
    ) -> None:
        """Give a request up to `max_tokens` proposals, and a step no more rows than `cost` lists."""
        self.cost = cost
        self.drafter = drafter
        self._proposers = list(proposers)
        self._max_tokens = max_tokens
        self._vocab_size = vocab_size
        self._can_roll_back = can_roll_back
        self._acceptance: dict[int, dict[str, Acceptance]] = {}  # by request index and kind

    @property
    def needs_hidden_states(self) -> bool:
        return self.drafter is not None and self.drafter.needs_hidden_states

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:
        if self.drafter:
            self.drafter.observe(running, states)

    def free(self, req_indices: list[int]) -> None:
        for req_index in req_indices:
            self._acceptance.pop(req_index, None)
            for proposer in self._proposers:
                proposer.free(req_index)
            if self.drafter:
                self.drafter.free(req_index)

    def propose(self, scheduled: SchedulerOutput, running: Mapping[int, Sequence]) -> dict[int, list[int]]:
        """Return tokens to check in `scheduled`, by request index. No earlier step may be in flight."""
        plan = self._plan(scheduled, running, in_flight=None)
        proposals = plan.looked_up
        if self.drafter and plan.wanted:
            drafted = self.drafter.draft(plan.wanted)
            for sequence, token_ids in drafted.items():
                self._note(sequence, _DRAFT_KIND, token_ids)
                usable = self._usable(sequence, token_ids)
                if usable:
                    proposals[sequence.req_index] = usable
        return proposals

    def propose_ahead(
        self, scheduled: SchedulerOutput, running: Mapping[int, Sequence], in_flight: Samples
    ) -> ProposalsAhead:
        """Return tokens to check in `scheduled`, which follow whatever the step `in_flight` gives."""
        plan = self._plan(scheduled, running, in_flight.proposals)
        proposals = plan.looked_up
        drafts = None
        if self.drafter and plan.wanted:
            drafts = self.drafter.draft_ahead(plan.wanted, in_flight)
        if drafts is None:
            return ProposalsAhead(proposals, plan.premises, drafts=None)
        for sequence, count in drafts.counts.items():
            proposals[sequence.req_index] = [DRAFTED] * count
        can_be_sampled = drafts.token_ids < self._vocab_size
        token_ids = torch.where(can_be_sampled, drafts.token_ids, NO_PROPOSAL)
        return ProposalsAhead(proposals, plan.premises, token_ids)

    def note_drafts(
        self, scheduled: SchedulerOutput, proposals: Mapping[int, list[int]], running: Mapping[int, Sequence]
    ) -> None:
        """Take note of the tokens that were DRAFTED in `scheduled`, now that `proposals` has them."""
        for req_index, token_ids in scheduled.proposals.items():
            if token_ids[0] != DRAFTED or req_index not in running:
                continue
            sequence = running[req_index]
            acceptance = self._acceptance[req_index].get(_DRAFT_KIND)
            if acceptance:
                acceptance.learn(sequence.token_ids)  # the drafts before these have only now been checked
            # Rows that got no draft have cost as much as rejected ones.
            drafted = proposals.get(req_index, [NO_PROPOSAL])
            self._note(sequence, _DRAFT_KIND, drafted)

    def _note(self, sequence: Sequence, kind: str, token_ids: list[int]) -> Acceptance:
        """Remember a proposal, to score it once the sequence's next tokens are known."""
        by_kind = self._acceptance[sequence.req_index]
        acceptance = by_kind.setdefault(kind, Acceptance())
        acceptance.position = len(sequence.token_ids)
        acceptance.token_ids = token_ids
        return acceptance

    def _usable(self, sequence: Sequence, token_ids: list[int]) -> list[int]:
        """Cut `token_ids` at one that cannot be sampled, or that nothing would follow."""
        stop_token_ids = sequence.request.stop_token_ids
        for index, token_id in enumerate(token_ids):
            if token_id >= self._vocab_size or token_id in stop_token_ids:
                return token_ids[:index]
        return token_ids

    def _plan(
        self,
        scheduled: SchedulerOutput,
        running: Mapping[int, Sequence],
        in_flight: Mapping[int, list[int]] | None,
    ) -> _Plan:
        """Choose the proposals for a step. `in_flight` has those of the step before, unless it has ended."""
        self.cost.begin_step(scheduled)
        plan = _Plan(looked_up={}, premises={}, wanted={})
        num_rows = scheduled.num_rows(can_roll_back=self._can_roll_back)
        if not self._has_room(scheduled, num_rows):
            return plan
        ends = {}
        for req_index, _, end in scheduled.chunks:
            if req_index in running:
                sequence = running[req_index]
                if end < len(sequence.token_ids):
                    return plan  # a prompt keeps the device busy
                ends[sequence] = end

        offers = self._offers(ends, in_flight)
        if not offers:
            return plan
        step = PlainStep(
            num_requests=len(ends),
            num_rows=num_rows,
            num_keys=sum(ends.values()),
            overlaps=in_flight is not None,
            can_roll_back=self._can_roll_back,
        )
        draft_cost = self.drafter.cost if self.drafter else None
        lengths = best_lengths(offers, step, self.cost, draft_cost)
        for sequence, length in lengths.items():
            offer = offers[sequence]
            if offer.token_ids[0] == DRAFTED:
                plan.wanted[sequence] = length
            else:
                plan.looked_up[sequence.req_index] = offer.token_ids[:length]
            if offer.premise:
                plan.premises[sequence.req_index] = offer.premise
        return plan

    def _has_room(self, scheduled: SchedulerOutput, num_rows: int) -> bool:
        """Return whether the step is a plain one, and small enough that further rows are cheap."""
        if scheduled.admissions or scheduled.rewound:
            return False
        if not 0 < num_rows < self.cost.max_rows:
            return False
        count = len(scheduled.chunks)
        return count <= 1 or self.cost.row_share(count) * count <= _FULL_LOAD

    def _offers(
        self, ends: Mapping[Sequence, int], in_flight: Mapping[int, list[int]] | None
    ) -> dict[Sequence, Offer]:
        """Return each sequence's best offer. `ends` has the end of each one's chunk."""
        offers = {}
        for sequence, end in ends.items():
            if in_flight is None:
                offer = self._best_offer(sequence, unsettled=None)
            elif end > len(sequence.token_ids):
                unsettled = in_flight.get(sequence.req_index, [])
                offer = self._best_offer(sequence, unsettled)
            else:  # it has sat the step in flight out
                continue
            if offer:
                offers[sequence] = offer
        return offers

    def _best_offer(self, sequence: Sequence, unsettled: list[int] | None) -> Offer | None:
        """Return the offer whose first token is most likely to be accepted.

        If a step in flight samples `sequence`, `unsettled` has the proposals that it checks, if any.
        """
        max_in_flight = 0 if unsettled is None else len(unsettled) + 1
        room = sequence.max_length - len(sequence.token_ids) - max_in_flight
        limit = min(self._max_tokens, room - 1)  # the step also samples a token of its own
        if limit < 1:
            return None
        processors = sequence.request.logits_processors
        if processors and processors.matcher and processors.matcher.is_slow:
            return None  # it gets no bitmasks past a proposal
        by_kind = self._acceptance.setdefault(sequence.req_index, {})
        for acceptance in by_kind.values():
            acceptance.learn(sequence.token_ids)

        offers = []
        for proposer in self._proposers:
            proposal = proposer.propose(sequence, max_in_flight + limit)
            if proposal is None:
                continue
            # Its first tokens predict the step in flight. The rest are likely right only if those are.
            num_predicted = 0
            if unsettled is not None:
                num_predicted = common_prefix_length(proposal.token_ids, unsettled) + 1
            usable = self._usable(sequence, proposal.token_ids)
            token_ids = usable[num_predicted : num_predicted + limit]
            if not token_ids:
                continue
            acceptance = self._note(sequence, proposal.kind, proposal.token_ids)
            rate = acceptance.rate(proposal.prior)
            first_chance = rate ** (num_predicted + 1)
            premise = None
            if num_predicted and proposer.needs_premise:
                predicted = proposal.token_ids[:num_predicted]
                premise = Premise(len(sequence.token_ids), predicted)
            offers.append(Offer(token_ids, first_chance, rate, premise=premise))

        if self.drafter and self.drafter.can_draft(sequence, is_ahead=unsettled is not None):
            rate = by_kind.get(_DRAFT_KIND, Acceptance()).rate(_DRAFT_PRIOR)
            num_draft_rows = max(1, max_in_flight)  # one for each outcome of the step in flight
            offers.append(Offer([DRAFTED] * limit, rate, rate, num_draft_rows))
        return max(offers, key=_FIRST_CHANCE, default=None)
