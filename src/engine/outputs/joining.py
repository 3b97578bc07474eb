"""Joins the deltas of a stream, as their declarations say."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from despina.engine.outputs.declarations import OUTPUTS, Declaration, Join, Type
from despina.engine.outputs.elements import join_json_lists
from despina.engine.outputs.output import Output


def join_values(declaration: Declaration, values: Sequence[Any]) -> Any:
    """Join one output's `values`, one from each delta of a choice.

    They may be a field of `Output`, a tensor's elements, or what the gateway has read from those.
    """
    if declaration.join is Join.LATEST:
        return values[-1]
    parts = [value for value in values if value is not None]
    if not parts:
        return None
    first = parts[0]
    if isinstance(first, str):
        return "".join(parts)
    if isinstance(first, list | tuple):
        return type(first)(itertools.chain.from_iterable(parts))
    if declaration.type is Type.JSON_LIST:
        return join_json_lists(parts)
    if isinstance(first, bytes):
        return b"".join(parts)
    return sum(parts)


def join_outputs(deltas: Sequence[Output]) -> Output:
    """Join the deltas of one choice. A field that does not add up is taken from the last."""
    if len(deltas) == 1:
        return deltas[0]
    sums = {}
    for declaration in OUTPUTS.values():
        if declaration.join is Join.ADD:
            for name in declaration.fields:
                values = [getattr(delta, name) for delta in deltas]
                sums[name] = join_values(declaration, values)
    return replace(deltas[-1], **sums)


def nothing_new(last: Output) -> Output:
    """Return a delta that repeats the state of a choice after `last`, and adds nothing to its output."""
    empty_values = {}
    for declaration in OUTPUTS.values():
        if declaration.join is Join.ADD:
            for name in declaration.fields:
                value_type = type(getattr(last, name))
                empty_values[name] = value_type()  # such as "", [], 0 or None
    return replace(last, **empty_values)
