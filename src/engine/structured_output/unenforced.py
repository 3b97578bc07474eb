"""Finds the keywords of a schema that its grammar does not enforce. A strict schema is refused for them."""

from despina.engine.schemas.exclusivity import are_exclusive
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
    """Collects such `keywords` while a grammar is written. The finished output is checked for them."""

    def __init__(self, reader: SchemaReader, is_strict: bool, is_tool: bool = False) -> None:
        self._reader = reader
        self._is_strict = is_strict
        self._is_tool = is_tool
        self._unions: set[tuple[int, str]] = set()  # each checked `oneOf`: its schema's id, and a type
        self.keywords: set[str] = set()

    def check(self, variant: Variant) -> None:
        keywords = _OF_ANY_TYPE + _BY_TYPE.get(variant.kind, ())
        for part in variant.parts:
            for keyword in keywords:
                if part.get(keyword) is not None and _has_effect(keyword, part):
                    self._add(keyword)
            if part.get("oneOf"):
                self._check_one_of(part, variant.kind)
        if variant.kind == "string" and self._is_strict:
            formats = variant.stated("format", str)
            for name in FORMATS_WITHOUT_PATTERN.intersection(formats):
                self._add("format", f" with the value {name}")

    def skip_pattern(self, variant: Variant, pattern: str, cause: Exception) -> None:
        """Do without a `pattern` that no grammar can enforce, or refuse the schema.

        It is skipped in a tool that is not strict, and beside a `format`, which zod repeats as a pattern.
        """
        may_skip = self._is_tool or variant.stated("format")
        if self._is_strict or not may_skip:
            raise ValueError(f"the `pattern` {pattern:.100} cannot be enforced: {cause}") from cause
        self.keywords.add("pattern")

    def _check_one_of(self, part: Schema, kind: str) -> None:
        """Check that a `oneOf` means the same as `anyOf`, which is how the grammar treats it."""
        key = (id(part), kind)
        if key in self._unions:
            return
        self._unions.add(key)
        if not are_exclusive(self._reader, part, kind):
            self._add("oneOf", " where a value may fit two of its schemas (use `anyOf`)")

    def _add(self, keyword: str, detail: str = "") -> None:
        if self._is_strict:
            raise ValueError(f"`{keyword}`{detail} cannot be enforced; leave it out, or do without `strict`")
        self.keywords.add(keyword)
