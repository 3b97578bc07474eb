"""What each fuser did to a model. A fuser also reports a slow path, with its cause, for a part it leaves."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

logger = logging.getLogger(__name__)


class Fusions(NamedTuple):
    """How many of a model's parts of one kind run as our op."""

    parts: str  # in the plural
    num_fused: int
    num_found: int


def log_fusions(reports: Iterable[Fusions]) -> None:
    """Say in one line what the fusers did. So a fuser that has stopped finding its parts shows too."""
    counts = [f"{report.num_fused} of {report.num_found} {report.parts}" for report in reports]
    logger.info("Fused in transformers' code: %s", ", ".join(counts))
