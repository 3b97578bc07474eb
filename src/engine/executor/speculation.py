"""What the engine core needs of speculative decoding. Start-up hands it a speculator that fulfils this."""

from collections.abc import Mapping
from typing import Protocol

from despina.engine.runner.samples import Samples
from despina.engine.runner.step import HiddenStates
from despina.engine.runner.tentative_proposals import ProposalsAhead
from despina.engine.scheduler.output import SchedulerOutput
from despina.engine.scheduler.sequence import Sequence


class Speculator(Protocol):
    """Proposes tokens for a step to check. Requests are named by their request index throughout."""

    @property
    def needs_hidden_states(self) -> bool:
        """Whether it must `observe` each step."""

    def free(self, req_indices: list[int]) -> None:
        """Forget the requests that have left."""

    def propose(self, scheduled: SchedulerOutput, running: Mapping[int, Sequence]) -> dict[int, list[int]]:
        """Return tokens to check in `scheduled`. No earlier step may be in flight."""

    def propose_ahead(
        self, scheduled: SchedulerOutput, running: Mapping[int, Sequence], in_flight: Samples
    ) -> ProposalsAhead:
        """Return tokens to check in `scheduled`, which follow whatever the step `in_flight` gives."""

    def note_drafts(
        self, scheduled: SchedulerOutput, proposals: Mapping[int, list[int]], running: Mapping[int, Sequence]
    ) -> None:
        """Take note of the tokens that were DRAFTED in `scheduled`, now that `proposals` has them."""

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:
        """Take note of the hidden states of the step that was just launched."""
