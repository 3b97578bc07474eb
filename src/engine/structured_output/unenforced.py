"""Finds the keywords of a schema that its grammar does not enforce. A strict schema is refused for them."""

from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.string_formats import FORMATS_WITHOUT_PATTERN
from despina.engine.schemas.variant import Schema, Variant

_OF_ANY_TYPE = ("not", "if", "$dynamicRef", "$recursiveRef")
_BY_TYPE = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
}


def _has_effect(keyword: str, part: Schema) -> bool:
    if keyword == "if":
        return "then" in part or "else" in part
    if keyword.startswith("unevaluated"):
        return part[keyword] not in (True, {})
    return keyword == "contains" or bool(part[keyword])


class Unenforced:
    def __init__(self, reader: SchemaReader, is_strict: bool, is_tool: bool = False) -> None:
        self._reader = reader
        self._is_strict = is_strict
        self._is_tool = is_tool
        self._unions: set[tuple[int, str]] = set()  # the ids of the `oneOf`s that were checked, with a type
        self.keywords: set[str] = set()

    def check(self, variant: Variant) -> None:
        for part in variant.parts:
            for keyword in (*_OF_ANY_TYPE, *_BY_TYPE.get(variant.kind, ())):
                if part.get(keyword) is not None and _has_effect(keyword, part):
                    self._add(keyword)
            if part.get("oneOf") and (id(part), variant.kind) not in self._unions:
                self._unions.add((id(part), variant.kind))
                if not self._reader.are_exclusive(part, variant.kind):
                    self._add("oneOf", " where a value may fit two of its schemas (use `anyOf`)")
        if variant.kind == "string" and self._is_strict:
            for name in FORMATS_WITHOUT_PATTERN.intersection(variant.stated("format", str)):
                self._add("format", f" with the value {name}")

    def skip_pattern(self, variant: Variant, pattern: str, cause: Exception) -> None:
        """Do without `pattern` in a tool that is not strict, or beside a `format`, which zod spells out."""
        if self._is_strict or not (self._is_tool or variant.stated("format")):
            raise ValueError(f"the `pattern` {pattern:.100} cannot be enforced: {cause}") from cause
        self.keywords.add("pattern")

    def _add(self, keyword: str, detail: str = "") -> None:
        if self._is_strict:
            raise ValueError(f"`{keyword}`{detail} cannot be enforced; leave it out, or do without `strict`")
        self.keywords.add(keyword)
