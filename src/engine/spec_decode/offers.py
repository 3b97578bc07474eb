"""Chooses how many of the tokens on offer a step checks, so that it gives the most tokens a second."""

from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

from despina.engine.scheduler.output import Premise
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.step_cost import StepCost

_MIN_GAIN = 1.05  # of a step's tokens a second, to be worth the host's work


class Offer(NamedTuple):
    """Tokens that a request could have checked."""

    token_ids: list[int]  # each is DRAFTED if the drafter has yet to be asked
    first_chance: float  # that the first token is accepted
    rate: float  # the chance of each further one, if those before it are
    num_draft_rows: int = 0  # that each token takes in the drafter; 0 for tokens that were looked up
    premise: Premise | None = None  # what the step in flight must give, or the tokens are withdrawn


class PlainStep(NamedTuple):
    """A step of decodes, before it has any proposals."""

    num_requests: int
    num_rows: int
    num_keys: int  # of all its requests
    overlaps: bool  # the step before is still in flight
    can_roll_back: bool  # the cache can forget a rejected proposal


def _likeliest_first(offers: Mapping[Sequence, Offer]) -> list[tuple[float, int, Sequence]]:
    """List each token on offer as its chance of being accepted, its depth and its sequence."""
    candidates = []
    for sequence, offer in offers.items():
        for depth in range(len(offer.token_ids)):
            chance = offer.first_chance * offer.rate**depth
            candidates.append((chance, depth, sequence))
    candidates.sort(key=itemgetter(0), reverse=True)
    return candidates


def best_lengths(
    offers: Mapping[Sequence, Offer], step: PlainStep, cost: StepCost, draft_cost: StepCost | None
) -> Counter[Sequence]:
    """Return how many tokens of each offer `step` should check.

    Tokens are added one by one, the likeliest first. The choice ends with the token at which the step's
    expected tokens a second were highest.
    """
    candidates = _likeliest_first(offers)
    if not candidates:
        return Counter()

    # The step without proposals, which could always overlap with the next.
    num_tokens = float(step.num_requests)
    num_rows = float(step.num_rows)
    extra_seconds = cost.per_key * step.num_keys  # beside those for the rows: for keys, and for drafting
    plain_seconds = cost.seconds_for(step.num_rows) + extra_seconds - cost.overlap_saves
    best_speed = _MIN_GAIN * num_tokens / plain_seconds
    if step.overlaps:
        extra_seconds -= cost.overlap_saves

    num_chosen = 0
    max_rows = cost.max_rows
    draft_rows = Counter[int]()  # by depth, since the drafter takes a step for each
    for count, (chance, depth, sequence) in enumerate(candidates, 1):
        num_tokens += chance
        num_rows += 1
        if not step.can_roll_back:  # the next step computes the token again, unless it knows of a rejection
            num_rows += 1 if step.overlaps else chance
        if num_rows > max_rows:
            break
        num_keys = len(sequence.token_ids)
        extra_seconds += cost.per_key * num_keys
        num_draft_rows = offers[sequence].num_draft_rows
        if draft_cost and num_draft_rows:
            before = draft_rows[depth]
            after = min(before + num_draft_rows, draft_cost.max_rows)
            draft_rows[depth] = after
            extra_seconds += draft_cost.seconds[after] - draft_cost.seconds[before]
            extra_seconds += draft_cost.per_key * num_keys * num_draft_rows
        speed = num_tokens / (cost.seconds_for(round(num_rows)) + extra_seconds)
        if speed > best_speed:
            best_speed = speed
            num_chosen = count
    return Counter(sequence for _, _, sequence in candidates[:num_chosen])
