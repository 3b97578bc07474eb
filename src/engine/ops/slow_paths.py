"""The record of a load: the fast paths that its model got, and the slow paths that serve in place of others.

A load runs on one thread, inside `recording_paths`. So engines in one process each have their own record.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


@dataclass
class PathRecord:
    """The paths that one load has taken."""

    fast_paths: list[str] = field(default_factory=list)
    slow_paths: dict[str, int] = field(default_factory=dict)  # each message's log level
    failed_checks: set[object] = field(default_factory=set)  # of kernels for quantised weights
    draft: "PathRecord | None" = None  # of a draft model or an MTP layer
    is_draft: bool = False

    @property
    def num_slow_paths(self) -> int:
        count = len(self.slow_paths)
        if self.draft:
            count += self.draft.num_slow_paths
        return count

    @property
    def num_failures(self) -> int:
        """Count the slow paths that stand in for something that the model should have had."""
        return sum(level == logging.ERROR for level in self.slow_paths.values())

    def summary(self) -> str:
        """Say in one line what the model got."""
        parts = [f"Fast paths: {', '.join(self.fast_paths) or 'none'}"]
        if self.draft:
            parts.append(f"The draft's: {', '.join(self.draft.fast_paths) or 'none'}")
        parts.append(f"Slow paths: {self.num_slow_paths}")
        return ". ".join(parts)


_current: ContextVar[PathRecord | None] = ContextVar("path_record", default=None)


def current_record() -> PathRecord:
    """Return the record of this thread's load. Outside a load, that is a new one which nobody keeps."""
    return _current.get() or PathRecord()


@contextmanager
def recording_paths(record: PathRecord) -> Iterator[None]:
    """Note in `record` each path that this thread reports meanwhile."""
    token = _current.set(record)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def recording_draft_paths() -> Iterator[None]:
    """Record a draft's paths apart from its target's, so that what both lack is reported for each."""
    target = current_record()
    draft = target.draft or PathRecord(is_draft=True)
    with recording_paths(draft):
        yield
    if draft.fast_paths or draft.slow_paths:
        target.draft = draft


def note_fast_path(name: str) -> None:
    """Add `name` to the line that says what the model got, unless it is there already."""
    record = current_record()
    if name not in record.fast_paths:
        record.fast_paths.append(name)


def log_slow_path(level: int, message: str, example: str | None = None) -> None:
    """Log and count `message`, once in a load. Only its first `example` is shown."""
    record = current_record()
    if message in record.slow_paths:
        return
    record.slow_paths[message] = level
    prefix = "In the draft: " if record.is_draft else ""
    suffix = f" (first seen in {example})" if example else ""
    logger.log(level, "%s%s%s", prefix, message, suffix)


def report_slow_path(effect: str, cause: str, remedy: str | None = None, example: str | None = None) -> None:
    """Report a slow path that is no fault: the user chose it, or no fast one fits the model's structure.

    This never fails a load. For something that the model should have had, use `selection.report_fallback`.
    """
    fix = f" To fix it, {remedy}." if remedy else ""
    log_slow_path(logging.WARNING, f"{effect}.{fix} The cause: {cause}", example)


def report_unquantized(cause: str, example: str | None = None) -> None:
    """Report that a matrix of a quantised model is held as plain numbers. Each cause counts once."""
    effect = "Some matrices are held unquantised, so they take more memory and time"
    report_slow_path(effect, cause, example=example)
