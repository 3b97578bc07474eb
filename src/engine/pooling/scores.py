"""Scores a document for a query, from the vectors that each has got on its own."""

import numpy as np

from despina.engine.pooling.plan import Comparison

_MIN_NORM = 1e-12  # so that a vector of zeros has a cosine of zero


def compare(comparison: Comparison, query: np.ndarray, document: np.ndarray) -> float:
    """Return a score that is higher for a better match. Both arrays are [rows, size]."""
    if comparison == "late_interaction":  # each of the query's tokens counts its best match
        return float((query @ document.T).max(axis=1).sum())
    if comparison == "euclidean":
        return -float(np.linalg.norm(query - document))
    if comparison == "manhattan":
        return -float(np.abs(query - document).sum())
    product = float(np.vdot(query, document))
    if comparison == "dot":
        return product
    return product / max(float(np.linalg.norm(query) * np.linalg.norm(document)), _MIN_NORM)
