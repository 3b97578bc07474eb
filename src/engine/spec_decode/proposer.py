"""The interfaces of proposers. One may be wrong at any time: that costs speed, and changes no token."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from despina.engine.runner.samples import Samples
from despina.engine.runner.step import HiddenStates
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.step_cost import StepCost


class Proposal(NamedTuple):
    """Tokens that a proposer expects next."""

    token_ids: list[int]
    kind: str  # acceptance is measured for each request and kind
    prior: float  # the acceptance rate to assume until then


class Drafts(NamedTuple):
    """Drafted tokens that the device is still computing."""

    token_ids: Tensor  # [request indices, tokens]; a request's drafts end at any NO_PROPOSAL
    counts: dict[Sequence, int]


class Proposer(ABC):
    """Looks tokens up at next to no cost, so it is asked at every step that has room for proposals."""

    # Whether a proposal is withdrawn if its first tokens fail to predict the step in flight. Otherwise the
    # rest is still checked, since it may be right after a token that was only replaced.
    needs_premise = False

    @abstractmethod
    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        """Guess up to `limit` tokens that follow `sequence.token_ids`."""

    def free(self, req_index: int) -> None:  # noqa: B027
        """Forget the request that has left `req_index`."""


class Drafter(ABC):
    """Proposes on the device, for a batch at a time. It is asked only for tokens that should pay."""

    cost: StepCost
    needs_hidden_states = False

    @abstractmethod
    def can_draft(self, sequence: Sequence, is_ahead: bool) -> bool:
        """Return whether `draft` may be asked for `sequence`, or `draft_ahead` if `is_ahead`."""

    def draft(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Guess that many tokens for each sequence. One that it has yet to catch up with gets none."""
        return {}

    @abstractmethod
    def draft_ahead(self, wanted: Mapping[Sequence, int], in_flight: Samples) -> Drafts | None:
        """Queue the guesses that follow whatever the step `in_flight` gives, without waiting for it."""

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:  # noqa: B027
        """Take note of the target's hidden states in a step, if it `needs_hidden_states`."""

    def free(self, req_index: int) -> None:  # noqa: B027
        """Forget the request that has left `req_index`."""
