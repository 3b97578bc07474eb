"""Measures how often a request's proposals are right."""

from dataclasses import dataclass

_PRIOR_TRIALS = 3  # a proposer's own estimate counts as this many trials
# The weight that earlier trials keep. It also fades without proposals, so a kind that failed is tried again.
_KEPT_PER_PROPOSAL = 0.9
_KEPT_PER_STEP = 0.99


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """Count the tokens with which both lists begin."""
    length = 0
    for first_id, second_id in zip(first, second, strict=False):
        if first_id != second_id:
            break
        length += 1
    return length


@dataclass(slots=True)
class Acceptance:
    """How often one kind of proposal has been right for one request, given that all before it were."""

    num_right: float = 0
    num_trials: float = 0
    # The last proposal, until it is scored.
    position: int = 0
    token_ids: list[int] | None = None

    def rate(self, prior: float) -> float:
        """Return the chance that a proposed token is right. Without any trials, it is `prior`."""
        num_right = self.num_right + prior * _PRIOR_TRIALS
        return num_right / (self.num_trials + _PRIOR_TRIALS)

    def learn(self, tokens: list[int]) -> None:
        """Score the last proposal by the request's `tokens` since. It counts even if no step checked it."""
        if not self.token_ids or len(tokens) <= self.position:
            self.num_right *= _KEPT_PER_STEP
            self.num_trials *= _KEPT_PER_STEP
            return
        end = self.position + len(self.token_ids)
        actual = tokens[self.position : end]
        num_right = common_prefix_length(actual, self.token_ids)
        num_trials = min(num_right + 1, len(actual))  # those after the first wrong token were not tried
        self.num_right = self.num_right * _KEPT_PER_PROPOSAL + num_right
        self.num_trials = self.num_trials * _KEPT_PER_PROPOSAL + num_trials
        self.token_ids = None
