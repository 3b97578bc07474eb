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
from despina.engine.structured_output.lark import EMPTY, Rules, either, quoted, repeated
from despina.engine.structured_output.pattern_parser import Item, UnsupportedPattern, parse_pattern


class StringWriter:
    """Writes the insides of strings. Every method returns the body of a terminal."""

    def __init__(self, rules: Rules, spell: Callable[[Characters], str] = bare) -> None:
        """`spell` gives the regex for any one character of a set."""
        self._rules = rules
        self._spell = spell

    @property
    def excluder(self) -> "StringWriter":
        """The writer for what a string must not be. It knows every spelling, so that none slips through."""
        return self

    def constant(self, text: str) -> str:
        if not text:
            return EMPTY
        terminals = [self._character(each_of(character)) for character in text]
        return " ".join(terminals)

    def any_text(self, least: int = 0, most: int | None = None) -> str:
        return repeated(self._character(EVERY_CHARACTER), least, most)

    def containing(self, pattern: str) -> str:
        """Match the strings in which `pattern` is found."""
        return self._to_the_end([parse_pattern(pattern)], is_at_start=True, may_skip=True)

    def matching(self, pattern: str) -> str:
        """Match the strings that `pattern` matches as a whole."""
        return self._to_the_end([parse_pattern(pattern), Item("end")], is_at_start=True)

    def _character(self, characters: Characters) -> str:
        return self._rules.add(f"/{self._spell(characters)}/", "CHARACTER")

    def _either(self, options: list[str]) -> str:
        return self._rules.add(either(options), "PATTERN")

    def plain(self, items: Sequence[Item], kind: str = "PATTERN") -> str:
        """Match `items`, which have no assertions. A `kind` in lower case makes each group a rule."""
        parts = []
        for item in items:
            if item.kind == "characters":
                part = self._character(item.characters)
            else:
                branches = [self.plain(branch, kind) for branch in item.branches]
                part = self._rules.add(either(branches), kind)
            if item.repeat == "{0,0}":
                parts.append(EMPTY)
            else:
                parts.append(part + item.repeat)
        return " ".join(parts) or EMPTY

    def _to_the_end(self, items: Sequence[Item], is_at_start: bool, may_skip: bool = False) -> str:
        """Match `items` and the rest of the string. With `may_skip`, any text may come first.

        Terminals have no anchors or look-aheads. But if a terminal runs to the string's end, `$` is the empty
        text, and a look-ahead is an intersection.
        """
        if not items:
            return self.any_text()
        first, *rest = items
        _check_assertion(first, is_at_start)
        if first.kind == "start":
            return self._to_the_end(rest, is_at_start)
        if _must_be_opened(first):
            options = []
            for branch in _branches(first):
                options.append(self._to_the_end([*branch, *rest], is_at_start, may_skip))
            return self._either(options)
        if may_skip:
            skipped = self.any_text()
            found = self._to_the_end([_shortest(first), *rest], is_at_start=False)
            return f"{skipped} {found}"
        if first.kind == "end":
            return self._at_the_end(rest, is_at_start)
        if first.kind in ("ahead", "not ahead"):
            return self._look_ahead(first, rest, is_at_start)

        plain = list(takewhile(lambda item: not item.has_assertion, items))
        remaining = items[len(plain) :]
        if not remaining:
            plain[-1] = _shortest(plain[-1])
        head = self.plain(plain)
        tail = self._to_the_end(remaining, is_at_start=False)
        return f"{head} {tail}"

    def _at_the_end(self, rest: Sequence[Item], is_at_start: bool) -> str:
        """Match `$`. The items after it, the `rest`, then have to match the empty text."""
        if not rest:
            return EMPTY
        after = self._either([self._to_the_end(rest, is_at_start)])
        return f"({EMPTY} & {after})"

    def _look_ahead(self, item: Item, rest: Sequence[Item], is_at_start: bool) -> str:
        writer = self
        negation = ""
        if item.kind == "not ahead":
            writer = self.excluder
            negation = "~"
        branches = [writer._to_the_end(branch, is_at_start) for branch in item.branches]
        ahead = self._either(branches)
        after = self._either([self._to_the_end(rest, is_at_start)])
        return f"({after} & {negation}{ahead})"


class BareStringWriter(StringWriter):
    """Writes strings that have no escapes."""

    def constant(self, text: str) -> str:
        return quoted(text)


class JsonStringWriter(StringWriter):
    """Spells characters as a JSON string may: bare, or as escapes."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules, in_json)

    @property
    def excluder(self) -> StringWriter:
        return StringWriter(self._rules, in_any_json)

    def constant(self, text: str) -> str:
        return " | ".join(map(quoted, json_spellings(text)))


def _check_assertion(item: Item, is_at_start: bool) -> None:
    """Refuse an anchor or a look-ahead that stands where a terminal cannot express it."""
    is_optional_group = item.kind == "group" and item.repeat == "{0,1}"
    if item.has_assertion and item.repeat and not is_optional_group:
        raise UnsupportedPattern("an anchor or a look-around is repeated")
    if item.kind == "start" and not is_at_start:
        raise UnsupportedPattern("^ is not at the start")


def _must_be_opened(item: Item) -> bool:
    """Return whether `item` is a group whose branches are each written together with what follows it.

    That lets an assertion inside it see the rest of the string. It also drops brackets that do nothing.
    """
    if item.kind != "group":
        return False
    does_nothing = len(item.branches) == 1 and not item.repeat
    return item.has_assertion or does_nothing


def _branches(group: Item) -> list[tuple[Item, ...]]:
    """Return the branches of a group that comes at most once, with an empty one if it is optional."""
    branches = list(group.branches)
    if group.repeat:
        branches.append(())
    return branches


def _shortest(item: Item) -> Item:
    """Repeat `item` as few times as it allows. Next to any text that matches the same, with less work."""
    if not item.repeat:
        return item
    least, _, _ = item.repeat.removeprefix("{").partition(",")
    return item._replace(repeat=f"{{{least},{least}}}")
