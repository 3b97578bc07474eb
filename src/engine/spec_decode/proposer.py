"""The interfaces of proposers. One may be wrong at any time: that costs speed, and changes no token."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from despina.engine.runner.model_runner import HiddenStates
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.step_cost import StepCost


class Proposal(NamedTuple):
    token_ids: list[int]
    kind: str  # acceptance is measured for each request and kind
    prior: float  # the acceptance rate to assume until then


class Proposer(ABC):
    """Looks tokens up at next to no cost, so it is asked at every step that has room for proposals."""

    @abstractmethod
    def propose(self, sequence: Sequence, limit: int) -> Proposal | None:
        """Guess up to `limit` tokens that follow `sequence.token_ids`."""

    def begin_step(self) -> None:  # noqa: B027
        """Renew any budget that the requests of one step share."""

    def free(self, req_index: int) -> None:  # noqa: B027
        """Forget the request that has left `req_index`."""


class Drafter(ABC):
    """A proposer that runs a model, for a batch at a time. It is asked only for tokens that should pay."""

    cost: StepCost
    needs_hidden_states = False

    @abstractmethod
    def can_draft(self, sequence: Sequence) -> bool: ...

    @abstractmethod
    def draft(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Guess that many tokens for each sequence. One that the model has yet to catch up with gets none."""

    def observe(self, running: Mapping[int, Sequence], states: HiddenStates) -> None:  # noqa: B027
        """Take note of the target's hidden states in a step, if it `needs_hidden_states`."""

    @abstractmethod
    def free(self, req_index: int) -> None:
        """Forget the request that has left `req_index`."""
