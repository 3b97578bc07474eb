"""Writes vectors and scores as Triton's tensors, or as JSON where a client cannot get those."""

from typing import Any

import msgspec
import numpy as np

from despina.engine.outputs.output import Pooled

POOLED_OUTPUTS = ("vectors", "scores", "row_counts", "input_indices")


def pooled_array(pooled: Pooled | None, name: str) -> np.ndarray | None:
    """Return the output `name`, or None if the request has no such result."""
    if pooled is None or pooled.has_vllm_form:
        return None
    if name in ("vectors", "scores"):
        holds_vectors = pooled.task.endswith("embed")
        return pooled.rows if holds_vectors == (name == "vectors") else None
    return pooled.row_counts if name == "row_counts" else pooled.input_indices


def pooled_json(pooled: Pooled, sent_outputs: frozenset[str]) -> bytes:
    """Return `text_output`. It also holds each array that is not among the `sent_outputs`."""
    if pooled.has_vllm_form:
        return msgspec.json.encode(pooled.rows[0].tolist())
    fields: dict[str, Any] = {
        "task": pooled.task,
        "labels": pooled.labels,
        "token_counts": pooled.token_counts.tolist(),
    }
    for name in POOLED_OUTPUTS:
        array = pooled_array(pooled, name)
        if array is None or name in sent_outputs:
            continue
        if array.ndim == 1:
            fields[name] = array.tolist()
        else:  # a row at a time, since a list of all would take eight times the array's memory
            fields[name] = [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in array]
    return msgspec.json.encode(fields)
