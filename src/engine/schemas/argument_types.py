"""Finds the JSON types that a tool's arguments may have, for formats that write every value as bare text.

Each part of a schema is visited once for a key, however many references lead to it, and unions are never
multiplied out. A malformed part allows anything here: it is the grammar that refuses it.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from despina.engine.schemas.references import References
from despina.engine.schemas.variant import JSON_TYPES, Schema, kind_of

Kinds = frozenset[str]  # `number` stands for `integer` too

_NOTHING: Kinds = frozenset()
_ANYTHING: Kinds = frozenset(JSON_TYPES.values()) - {"integer"}
_QUICK_SECONDS = 0.001  # work for one key that does not count against the allowance
_MAX_PATTERN_SIZE = 200_000  # characters, with its counted repeats written out, as the library does
_COUNTED_REPEAT = re.compile(r"(?<=(.))\{(\d+)", re.DOTALL)
_VERBOSE_FLAG = re.compile(r"\(\?\w*x")  # which lets a pattern spell its repeats in other ways


class Allowance:
    """The CPU time that a request's schemas may take on the calling thread."""

    def __init__(self, seconds: float) -> None:
        self.renew(seconds)

    def renew(self, seconds: float) -> None:
        self._seconds = seconds
        self.resume()

    def resume(self) -> None:
        """Start counting on this thread."""
        self._start = time.thread_time()

    def pause(self) -> None:
        """Charge the time since `resume`, unless it was negligible."""
        spent = time.thread_time() - self._start
        if spent > _QUICK_SECONDS:
            self._seconds -= spent

    def check(self) -> float:
        """Return the seconds that are left, or raise TimeoutError."""
        left = self._seconds - (time.thread_time() - self._start)
        if left <= 0:
            raise TimeoutError
        return left


@dataclass(eq=False)
class _Object:
    """What one part of a schema says of the arguments, and the other parts that it brings in."""

    listed: dict[str, Kinds | None]  # None for a key that is only required
    patterns: list[tuple[regex.Pattern[str], Kinds]]
    others: Kinds  # for a key that is not listed and matches no pattern
    unions: list[list["_Object"]]  # the arguments satisfy one branch of each


class _Found(NamedTuple):
    """The types that a key may have. If any alternative lists the key, only those alternatives count."""

    kinds: Kinds  # in all the alternatives
    listed_kinds: Kinds  # in those that list the key


def _stated(schema: Schema, keyword: str, kind: type) -> Any:
    """Return the value of `keyword`, or an empty `kind` if it is missing or malformed."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _own_kinds(schema: Schema) -> Kinds:
    """Return the types that `schema` allows by its own keywords, apart from its references and unions."""
    if schema.get("not") in ({}, True):
        return _NOTHING
    kinds = _ANYTHING
    names = _stated(schema, "type", list) or _stated(schema, "type", str).split()
    if names:
        kinds &= {str(name).replace("integer", "number") for name in names}
    if isinstance(schema.get("enum"), list):
        kinds &= set(map(kind_of, schema["enum"]))
    if "const" in schema:
        kinds &= {kind_of(schema["const"])}
    return kinds


def _compile(pattern: str) -> regex.Pattern[str]:
    """Compile a client's pattern. That has no time limit, so a pattern that could grow huge is refused."""
    group_repeats = 1  # groups may be nested, so their counts multiply
    other_repeats = 1
    for repeated, digits in _COUNTED_REPEAT.findall(pattern):
        count = max(1, int(digits))
        if repeated == ")":
            group_repeats *= count
        else:
            other_repeats = max(other_repeats, count)
    size = len(pattern) * group_repeats * other_repeats
    if size > _MAX_PATTERN_SIZE or _VERBOSE_FLAG.search(pattern):
        raise ValueError(f"the key pattern {pattern:.100} is too complex")
    return regex.compile(pattern, cache_pattern=False)


class _Reader:
    """Turns a schema into a graph of `_Object`s."""

    def __init__(self, root: Schema, allowance: Allowance) -> None:
        self.keys: set[str] = set()
        self.has_patterns = False
        self._references = References(root)
        self._allowance = allowance
        # Both are by a schema's id. An entry is made before it is read, which ends a circle of references.
        self._kinds: dict[int, Kinds] = {}
        self._objects: dict[int, _Object] = {}

    def object(self, schema: Any) -> _Object:
        key = id(schema)
        if key not in self._objects:
            self._objects[key] = _Object(listed={}, patterns=[], others=_ANYTHING, unions=[])
            if "object" not in self._kinds_of(schema):
                self._objects[key].others = _NOTHING
            elif isinstance(schema, dict):
                self._objects[key] = self._read_object(schema)
        return self._objects[key]

    def _read_object(self, schema: Schema) -> _Object:
        listed: dict[str, Kinds | None] = {}
        for key in _stated(schema, "required", list):
            listed[str(key)] = None
        for key, value_schema in _stated(schema, "properties", dict).items():
            listed[key] = self._kinds_of(value_schema)
        patterns = []
        others = self._kinds_of(schema.get("additionalProperties"))
        for pattern, value_schema in _stated(schema, "patternProperties", dict).items():
            self._allowance.check()
            try:
                patterns.append((_compile(pattern), self._kinds_of(value_schema)))
            except regex.error:
                others = _ANYTHING
        self.keys.update(listed)
        if patterns:
            self.has_patterns = True
        unions = []
        for union in self._unions(schema):
            unions.append([self.object(branch) for branch in union])
        return _Object(listed, patterns, others, unions)

    def _kinds_of(self, schema: Any) -> Kinds:
        if not isinstance(schema, dict):
            return _NOTHING if schema is False else _ANYTHING
        key = id(schema)
        if key not in self._kinds:
            self._allowance.check()
            kinds = _own_kinds(schema)
            self._kinds[key] = kinds
            for union in self._unions(schema):
                kinds &= _NOTHING.union(*map(self._kinds_of, union))
            self._kinds[key] = kinds
        return self._kinds[key]

    def _unions(self, schema: Schema) -> list[list[Any]]:
        """List what `schema` brings in. A part of `allOf`, or a reference, is a union of one branch."""
        unions = [[part] for part in _stated(schema, "allOf", list)]
        for keyword in ("anyOf", "oneOf"):
            branches = _stated(schema, keyword, list)
            if branches:
                unions.append(branches)
        if schema.get("$ref") is not None:
            with suppress(ValueError):
                unions.append([self._references.target(schema)])
        return unions


class ArgumentTypes:
    """A table of one tool's arguments. Making it, and `kinds_of`, raise TimeoutError past `allowance`."""

    def __init__(self, schema: Schema, allowance: Allowance) -> None:
        self._allowance = allowance
        reader = _Reader(schema, allowance)
        self._root = reader.object(schema)
        self._listed = {key: self._look_up(key) for key in reader.keys}
        self._unlisted: Kinds | None = None  # without patterns, all unlisted keys have the same types
        if not reader.has_patterns:
            self._unlisted = self._look_up(None)

    def kinds_of(self, key: str) -> Kinds:
        """Return the types that `key` may have. Only a key that needs `patternProperties` takes any work."""
        kinds = self._listed.get(key, self._unlisted)
        if kinds is not None:
            return kinds
        self._allowance.resume()
        try:
            return self._look_up(key)
        finally:
            self._allowance.pause()

    def _look_up(self, key: str | None) -> Kinds:
        found = self._find(self._root, key, {})
        # A key that can have no value is never written, unless the grammar has left it free.
        return found.listed_kinds or found.kinds or _ANYTHING

    def _find(self, part: _Object, key: str | None, known: dict[_Object, _Found]) -> _Found:
        if part not in known:
            self._allowance.check()
            kinds = self._own_value_kinds(part, key)
            listed_kinds = kinds if key in part.listed else _NOTHING
            for union in part.unions:
                in_any_branch = _NOTHING
                for branch in union:
                    found = self._find(branch, key, known)
                    in_any_branch |= found.kinds
                    listed_kinds |= found.listed_kinds
                kinds &= in_any_branch
            known[part] = _Found(kinds, listed_kinds & kinds)
        return known[part]

    def _own_value_kinds(self, part: _Object, key: str | None) -> Kinds:
        if key is None:
            return part.others
        stated = []
        for pattern, kinds in part.patterns:
            seconds_left = self._allowance.check()
            if pattern.search(key, timeout=seconds_left, concurrent=False):
                stated.append(kinds)
        described = part.listed.get(key)
        if described is not None:
            stated.append(described)
        if not stated:
            return part.others
        return _ANYTHING.intersection(*stated)
