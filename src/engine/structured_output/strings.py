"""Writes the terminals for the inside of a string, from its patterns and lengths."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from despina.engine.structured_output.characters import (
    EVERY_CHARACTER,
    Characters,
    bare,
    each_of,
    in_any_json,
    in_json,
    json_spellings,
)
from despina.engine.structured_output.lark import Rules, either, quoted, repeated
from despina.engine.structured_output.pattern_parser import Item, UnsupportedPattern, parse_pattern


def _shortest(item: Item) -> Item:
    """Repeat `item` as seldom as it allows. Beside any text that means the same, and spares the lexer."""
    least = item.repeat[1:].partition(",")[0]
    return item._replace(repeat=f"{{{least},{least}}}") if item.repeat else item


class StringWriter:
    """Every method returns the body of a terminal. `spell` gives the regex for one of some characters."""

    def __init__(self, rules: Rules, spell: Callable[[Characters], str] = bare) -> None:
        self._rules = rules
        self._spell = spell

    @property
    def excluder(self) -> "StringWriter":
        """The writer for what a string must not be. It knows every spelling, so that none slips through."""
        return self

    def constant(self, text: str) -> str:
        return " ".join(self._character(each_of(one)) for one in text) or '""'

    def any_text(self, least: int = 0, most: int | None = None) -> str:
        return repeated(self._character(EVERY_CHARACTER), least, most)

    def containing(self, pattern: str) -> str:
        """Match the strings in which `pattern` is found."""
        return self._to_the_end([parse_pattern(pattern)], is_at_start=True, may_skip=True)

    def _character(self, characters: Characters) -> str:
        return self._rules.add(f"/{self._spell(characters)}/", "CHARACTER")

    def _either(self, options: list[str]) -> str:
        return self._rules.add(either(options), "PATTERN")

    def _plain(self, items: Sequence[Item]) -> str:
        """Match `items`, which have no assertions."""
        parts = []
        for item in items:
            if item.kind == "characters":
                part = self._character(item.characters)
            else:
                part = self._either([self._plain(branch) for branch in item.branches])
            parts.append('""' if item.repeat == "{0,0}" else part + item.repeat)
        return " ".join(parts) or '""'

    def _to_the_end(self, items: Sequence[Item], is_at_start: bool, may_skip: bool = False) -> str:
        """Match `items` and the rest of the string. With `may_skip`, any text may come first.

        Terminals have no anchors or look-aheads. But up to the string's end, a look-ahead is an intersection.
        """
        if not items:
            return self.any_text()
        first, *rest = items
        if first.has_assertion and first.repeat not in ("", "{0,1}" * (first.kind == "group")):
            raise UnsupportedPattern("an anchor or a look-around is repeated")
        if first.kind == "start":
            if not is_at_start:
                raise UnsupportedPattern("^ is not at the start")
            return self._to_the_end(rest, is_at_start)
        if first.kind == "group" and (first.has_assertion or (len(first.branches) == 1 and not first.repeat)):
            branches = first.branches + ((),) * bool(first.repeat)
            return self._either([self._to_the_end([*one, *rest], is_at_start, may_skip) for one in branches])
        if may_skip:
            return f"{self.any_text()} {self._to_the_end([_shortest(first), *rest], False)}"
        if first.kind == "end":
            return f'("" & {self._either([self._to_the_end(rest, is_at_start)])})' if rest else '""'
        if first.kind in ("ahead", "not ahead"):
            writer, sign = (self, "") if first.kind == "ahead" else (self.excluder, "~")
            ahead = self._either([writer._to_the_end(branch, is_at_start) for branch in first.branches])
            return f"({self._either([self._to_the_end(rest, is_at_start)])} & {sign}{ahead})"
        plain = list(takewhile(lambda item: not item.has_assertion, items))
        if len(plain) == len(items):
            plain[-1] = _shortest(plain[-1])
        return f"{self._plain(plain)} {self._to_the_end(items[len(plain) :], False)}"


class BareStringWriter(StringWriter):
    def constant(self, text: str) -> str:
        return quoted(text)


class JsonStringWriter(StringWriter):
    """It spells characters as a JSON string may: bare, or as escapes."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules, in_json)

    @property
    def excluder(self) -> StringWriter:
        return StringWriter(self._rules, in_any_json)

    def constant(self, text: str) -> str:
        return " | ".join(map(quoted, json_spellings(text)))
