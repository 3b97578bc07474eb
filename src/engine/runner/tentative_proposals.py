"""The proposals of a step whose decoder is queued before the step before it has ended.

The scheduler has set rows aside for them. Which of those rows hold a proposal is known only after that step.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from despina.engine.runner.device_tokens import DeviceTokens
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import DRAFTED, NO_PROPOSAL, Premise, SchedulerOutput


class ProposalsAhead(NamedTuple):
    """The proposals for a step that is scheduled while another is in flight. All are by request index."""

    proposals: dict[int, list[int]]  # the drafter's tokens are DRAFTED
    premises: dict[int, Premise]
    drafts: Tensor | None  # the DRAFTED tokens


class TentativeProposals:
    """Takes one step's proposals into the request table: first for the decoder, then for the sampler."""

    def __init__(self, scheduled: SchedulerOutput, table: RequestTable) -> None:
        self._scheduled = scheduled
        self._table = table
        self._num_drafted = {
            req_index: len(token_ids)
            for req_index, token_ids in scheduled.proposals.items()
            if token_ids[0] == DRAFTED
        }
        self._wait: Callable[[], list] | None = None

    def receive_drafts(
        self,
        drafts: Tensor | None,
        share: Callable[[Tensor], None],
        device_tokens: DeviceTokens,
        transfer: Transfer,
    ) -> None:
        """Give the decoder the DRAFTED tokens. Only rank 0 has `drafts`, and `share` sends them on."""
        if not self._num_drafted:
            return
        width = max(self._num_drafted.values())
        stored = device_tokens.ahead[:, :width]
        received = stored.new_empty(stored.shape)
        if drafts is not None:
            received.copy_(drafts[:, :width])
        share(received)
        stored.copy_(received.clamp(min=0))  # a row without a proposal computes any token
        placeholders = {
            req_index: device_tokens.placeholders_ahead(req_index, count)
            for req_index, count in self._num_drafted.items()
        }
        self._table.set_proposals(self._scheduled.proposals | placeholders)
        self._wait = transfer.download([received])

    def confirm(self) -> None:
        """Leave only the real proposals in the table. It must have the tokens of the step before by now."""
        table = self._table
        proposals = dict(self._scheduled.proposals)
        if self._wait:
            (drafts,) = self._wait()
            for req_index, count in self._num_drafted.items():
                drafted = drafts[req_index, :count].tolist()
                if NO_PROPOSAL in drafted:
                    drafted = drafted[: drafted.index(NO_PROPOSAL)]
                proposals[req_index] = drafted
        for req_index, premise in self._scheduled.premises.items():
            end = table.num_tokens[req_index]
            actual = table.token_ids[req_index, premise.position : end]
            if actual.tolist() != premise.token_ids:
                proposals.pop(req_index, None)
        real = {req_index: token_ids for req_index, token_ids in proposals.items() if token_ids}
        table.set_proposals(real)
