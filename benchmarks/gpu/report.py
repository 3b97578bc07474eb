"""Print a part's figures and failures, and pass them on to ci/gpu.sh."""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ci.gpu_check.results import LOG_VARIABLE, describe_figure


def _log(kind: str, **fields: Any) -> None:
    """Add a finding to the part's log. A part that was started by hand has none."""
    with open(os.environ.get(LOG_VARIABLE, os.devnull), "a") as file:
        print(json.dumps({"$report_type": kind, **fields}), file=file)


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


class Report:
    def __init__(self, part: str, is_tiny: bool) -> None:
        self.part, self.is_tiny, self.has_failed = part, is_tiny, False

    def figure(
        self, name: str, value: float, unit: str, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        """Record `value`, with its target if it has one. Missing the target does not fail the part."""
        target, is_met = None, None
        if at_least is not None:
            target, is_met = {"at_least": at_least}, value >= at_least
        elif at_most is not None:
            target, is_met = {"at_most": at_most}, value <= at_most
        is_met = None if self.is_tiny else is_met
        figure = {"name": name, "value": float(f"{value:.4g}"), "unit": unit, "target": target, "met": is_met}
        print(describe_figure(figure), flush=True)
        _log("figures", **figure)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record an exception from the block and go on. The part fails once it ends."""
        try:
            yield
        except Exception as error:
            self.has_failed = True
            traceback.print_exc()
            _log("failures", name=name, error=_one_line(error))

    @contextmanager
    def attempt_peer(self, name: str) -> Iterator[None]:
        """Record an exception from another library's kernel and go on. The part can still pass."""
        try:
            yield
        except Exception as error:
            print(f"{name} failed: {_one_line(error)[:120]}", flush=True)
            _log("peer_failures", name=name, error=_one_line(error))
