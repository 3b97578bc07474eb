"""Checks a finished output against a schema that has keywords which no grammar can enforce."""

import json
import re
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import jsonschema
import referencing
from jsonschema import ValidationError
from jsonschema.validators import extend, validator_for

from despina.engine.schemas.string_formats import FORMAT_PATTERNS
from despina.engine.schemas.variant import Schema, matches

_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
_DYNAMIC_REFERENCE = re.compile(r'"\$(dynamic|recursive)Ref"')

_Errors = Iterator[ValidationError]

# The library calls a keyword's check with its validator, the keyword's value, the instance and the schema.


def _pattern(_: Any, pattern: str, value: Any, __: Schema) -> _Errors:
    """Check `pattern`, which may name Unicode's classes. The library's own check cannot read those."""
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _format(_: Any, name: str, value: Any, __: Schema) -> _Errors:
    """Check `format` as the grammar does. It may be all that tells the schemas of a `oneOf` apart."""
    if not isinstance(value, str) or name not in FORMAT_PATTERNS:
        return
    if not matches(FORMAT_PATTERNS[name], value):
        yield ValidationError(f"{value!r} is no {name}")


def _multiple_of(_: Any, step: float, value: Any, __: Schema) -> _Errors:
    """Check `multipleOf` in decimals, as the grammar does. In floats, 0.3 is no multiple of 0.1."""
    if type(value) not in (int, float):
        return
    remainder = Fraction(str(value)) % Fraction(str(step))
    if remainder:
        yield ValidationError(f"{value} is not a multiple of {step}")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    if isinstance(value, list):
        return "array", tuple(map(_hashable, value))
    return isinstance(value, bool), value  # in JSON, true is not 1


def _unique_items(_: Any, is_wanted: bool, value: Any, __: Schema) -> _Errors:
    """Check `uniqueItems` in one pass. The library compares all pairs of objects, which takes seconds."""
    if not is_wanted or not isinstance(value, list):
        return
    distinct = set(map(_hashable, value))
    if len(distinct) < len(value):
        yield ValidationError(f"{value!r} has an item twice")


class _Outcome(NamedTuple):
    first_error: ValidationError | None
    value: Any  # held so that no other value gets its id


class _References:
    """Checks each `$ref` once for each value. The library follows every path that leads to it."""

    def __init__(self, follow: Callable[..., _Errors]) -> None:
        self._follow = follow
        self.known: dict[tuple[int, int], _Outcome] = {}  # by the ids of the schema and the value

    def __call__(self, validator: Any, reference: str, value: Any, schema: Schema) -> _Errors:
        key = (id(schema), id(value))
        if key not in self.known:
            errors = self._follow(validator, reference, value, schema)
            self.known[key] = _Outcome(next(iter(errors), None), value)
        error = self.known[key].first_error
        if error is not None:
            yield ValidationError(error.message, validator=error.validator)


def _draft_of(schema: Schema) -> Any:
    """Return the validator class of the draft that `schema` names, or else of the newest that it fits."""
    named = validator_for(schema, default=None)
    if named:
        return named
    for draft in _DRAFTS:
        if draft(draft.META_SCHEMA).is_valid(schema):
            return draft
    return _DRAFTS[0]


class FinalCheck:
    """jsonschema's validator for one schema, with our own checks for some keywords."""

    def __init__(self, schema: Schema) -> None:
        draft = _draft_of(schema)
        dependencies = jsonschema.Draft7Validator.VALIDATORS["dependencies"]
        keywords: dict[str, Any] = {
            "pattern": _pattern,
            "format": _format,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
            "dependencies": dependencies,
        }
        self._references = _References(draft.VALIDATORS["$ref"])
        if not _DYNAMIC_REFERENCE.search(json.dumps(schema)):  # whose target depends on the path to it
            keywords["$ref"] = self._references
        # With `$schema`, a reference to the root would go back to the library's keywords.
        schema = {key: value for key, value in schema.items() if key != "$schema"}
        # An empty registry keeps the library from fetching a `$ref`.
        self._validator = extend(draft, keywords)(schema, registry=referencing.Registry())

    def find_fault(self, text: bytes) -> str:
        """Return what is wrong with the JSON `text`, or nothing."""
        try:
            errors = self._validator.iter_errors(json.loads(text))
            error = next(errors, None)
        except Exception as cause:  # a malformed schema raises all kinds
            return f"the output cannot be checked against the schema: {cause}"
        finally:
            self._references.known.clear()
        if error is None:
            return ""
        return f"the output breaks `{error.validator}`, which is checked at its end: {error.message:.200}"
