"""Keeps the running requests within the runner's slots for LoRA adapters. The base model needs none."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from despina.engine.scheduler.sequence import Sequence

_BASE_MODEL = 0


def has_adapter_slot(sequence: Sequence, running: Iterable[Sequence], num_slots: int) -> bool:
    """Return whether the adapter of `sequence` has a slot, or could get a free one."""
    adapter = sequence.request.adapter
    if adapter == _BASE_MODEL:
        return True
    in_use = {other.request.adapter for other in running}
    in_use.discard(_BASE_MODEL)
    return adapter in in_use or len(in_use) < num_slots


def users_of_one_slot(candidates: list[Sequence], running: Iterable[Sequence]) -> list[Sequence]:
    """Return the fewest `candidates` whose preemption frees an adapter's slot, or none if none would."""
    num_users = Counter(sequence.request.adapter for sequence in running)
    by_adapter: defaultdict[int, list[Sequence]] = defaultdict(list)
    for candidate in candidates:
        by_adapter[candidate.request.adapter].append(candidate)
    choices = []
    for adapter, users in by_adapter.items():
        if adapter != _BASE_MODEL and len(users) == num_users[adapter]:
            choices.append(users)
    return min(choices, key=len, default=[])
